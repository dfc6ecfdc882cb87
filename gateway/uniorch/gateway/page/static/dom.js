// Builds elements. A string always becomes a text node, so no data is ever read as markup.

const nodesOf = (children) => children.flat(Infinity).filter((each) => each || each === 0);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...nodesOf(children));
  return element;
}

export const h = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Changes only what differs, which keeps the selection and scroll positions. The focus stays with what it was on,
// wherever that goes, if that has a data-key.
export function show(target, ...children) {
  const key = focusedKey(target);
  patchChildren(target, h("div", {}, children));
  if (key && key !== focusedKey(target)) target.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

export const focusedKey = (within) => (within.contains(document.activeElement) ? document.activeElement.dataset.key : undefined);

function patchChildren(old, fresh) {
  const children = [...fresh.childNodes];
  children.forEach((child, index) => {
    const current = old.childNodes[index];
    if (!current) old.append(child);
    else if (current.nodeName !== child.nodeName) current.replaceWith(child);
    else patch(current, child);
  });
  while (old.childNodes.length > children.length) old.lastChild.remove();
}

function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  patchChildren(old, fresh);
}

// What the visitor has unfolded, by the key in a button's data-more or data-fold.
export const extraRows = new Map();
export const unfolded = new Set();

// Long lists come a part at a time. An item that `stays` is shown wherever it stands.
export function limited(key, items, first, render, stays = () => false) {
  const shown = items.filter((item, index) => index < first + (extraRows.get(key) ?? 0) || stays(item));
  const rest = items.length - shown.length;
  return [render(shown), rest > 0 && h("button", { class: "more", "data-more": key, "data-key": `more ${key}` }, `Show more (${count(rest)} left)`)];
}

export const table = (headers, rows) =>
  h("table", {},
    h("thead", {}, h("tr", {}, headers.map((each) => h("th", { scope: "col" }, each)))),
    h("tbody", {}, rows.map((row) => h("tr", {}, row.map((each) => h("td", {}, each))))));

export const faint = (...children) => h("span", { class: "faint" }, children);
export const note = (text) => h("p", { class: "faint" }, text);
export const badge = (state) => h("span", { class: `badge ${state}` }, state);

export const bar = (fraction) =>
  svg("svg", { class: "bar", "aria-hidden": "true" },
    svg("rect", { width: `${Math.round(100 * Math.min(1, fraction || 0))}%`, height: "100%" }));

export function matching(query, items, words) {
  const terms = query.toLowerCase().split(/\s+/).filter(Boolean);
  if (!terms.length) return items;
  return items.filter((item) => {
    const text = words(item).join(" ").toLowerCase();
    return terms.every((term) => text.includes(term));
  });
}

export function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

export const byName = new Intl.Collator("en", { numeric: true }).compare;
export const count = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const figure = (number) => String(Number(number.toPrecision(3)));
export const percent = (fraction, digits = 0) => `${(100 * fraction).toFixed(digits)}%`;
export const gibibytes = (bytes) => figure(bytes / 2 ** 30);
export const median = (numbers) => [...numbers].sort((a, b) => a - b)[numbers.length >> 1];

export function duration(seconds) {
  if (seconds < 1e-3) return `${figure(seconds * 1e6)} µs`;
  return seconds < 1 ? `${figure(seconds * 1e3)} ms` : `${figure(seconds)} s`;
}

export function elapsed(seconds) {
  const [size, unit] = [[172800, "d"], [7200, "h"], [120, "min"]].find(([least]) => seconds >= least) ?? [2, "s"];
  return `${Math.max(0, Math.round((2 * seconds) / size))} ${unit}`;
}
