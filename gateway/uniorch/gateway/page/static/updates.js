// Asks the gateway, keeps asking, and says when what is shown is no longer true.

import { elapsed, h, show } from "./dom.js";

// An answer is given up after this long, and data is stale once it is that much overdue.
const TIMEOUT_MS = 8000, OVERDUE_MS = 4000;
// A load that is slow is repeated less often, to spare a large fleet's head, but never less than this.
const LONGEST_PAUSE_MS = 5000;

const problems = new Map(), sources = [];
let paused = false;

export async function ask(path, options) {
  try {
    const response = await fetch(`api/${path}`, { ...options, signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (response.ok) return await response.json();
    const { error } = await response.json().catch(() => ({ error: response.statusText }));
    if (response.status === 401) dispatchEvent(new Event("unauthorized"));
    throw Object.assign(new Error(error), { status: response.status });
  } catch (error) {
    throw error.status ? error : new Error("The gateway does not answer.");
  }
}

// `texts` is one, a list, or nothing once the source is well again.
export function report(source, texts) {
  problems.set(source, texts);
  const all = new Set([...problems.values()].flat().filter(Boolean));
  show(document.querySelector("#problems"), [...all].map((each) => h("p", { class: "alert" }, each)));
}

// Returns a function that loads at once. A source that runs `always` does so in a paused or hidden tab too.
export function keepFresh(seconds, load, { always = false } = {}) {
  const source = { loadedAt: Date.now(), dueAt: Date.now() + OVERDUE_MS, always, turn: 0 };
  source.load = async () => {
    const turn = ++source.turn, startedAt = Date.now();
    clearTimeout(source.timer);
    const error = await load().then(() => undefined, (thrown) => thrown);
    if (turn !== source.turn) return;
    const pause = error ? 1000 : Math.max(1000 * seconds, Math.min(LONGEST_PAUSE_MS, 8 * (Date.now() - startedAt)));
    if (!error) Object.assign(source, { loadedAt: Date.now(), dueAt: Date.now() + pause + OVERDUE_MS });
    source.timer = setTimeout(() => (always || !(paused || document.hidden)) && source.load(), pause);
    report(source, error?.message);
    reportAge();
  };
  sources.push(source);
  source.load();
  return source.load;
}

export function setPaused(value) {
  paused = value;
  catchUp();
  reportAge();
}

export function stopUpdates() {
  for (const source of sources.splice(0)) {
    source.turn++;
    clearTimeout(source.timer);
    report(source);
  }
  reportAge();
}

function catchUp() {
  if (paused || document.hidden) return;
  for (const source of sources) source.load();
}

function reportAge() {
  const stale = sources.filter((each) => !each.always && (paused || Date.now() > each.dueAt));
  const age = elapsed((Date.now() - Math.min(...stale.map((each) => each.loadedAt))) / 1000);
  const text = paused ? `Updates are paused. What is shown is ${age} old.` : `No update for ${age}. What is shown is out of date.`;
  show(document.querySelector("#stale"), stale.length > 0 && h("p", { class: "alert" }, text));
  document.querySelector("main").classList.toggle("stale", stale.length > 0 && !paused);
}

setInterval(reportAge, 1000);
document.addEventListener("visibilitychange", catchUp);
