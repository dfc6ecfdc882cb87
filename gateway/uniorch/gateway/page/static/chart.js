// A line chart over a job's steps.

import { count, h, svg } from "./dom.js";

const WIDTH = 360, HEIGHT = 170, LEFT = 50, RIGHT = 14, TOP = 8, BOTTOM = 22;
// A line of more points has a dot only on its last.
const MAX_DOTS = 40;

function ticks(low, high, least = 0) {
  const rough = Math.max((high - low) / 5, least) || Math.abs(high) / 4 || 1;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((each) => each * power >= rough) * power;
  const first = Math.floor(low / step), last = Math.max(first + 1, Math.ceil(high / step));
  return Array.from({ length: last - first + 1 }, (_, index) => Number(((first + index) * step).toPrecision(12)));
}

// Each of the `series` is a key, a label and points that have that key. Values above `most` are drawn at the top edge.
export function chart(title, series, format, { fromZero = false, most = Infinity } = {}) {
  const lines = series
    .map(([key, label, points]) => ({ key, label, newest: points.at(-1), points: points.filter((each) => each[key] !== null) }))
    .filter((line) => line.points.length);
  if (!lines.length) return h("figure", {}, h("figcaption", {}, h("b", {}, title), "not a number"));
  const values = lines.flatMap((line) => line.points.map((each) => Math.min(most, each[line.key])));
  const ys = ticks(Math.min(...values, fromZero ? 0 : Infinity), Math.max(...values));
  const lastStep = Math.max(...lines.map((line) => line.newest.step));
  const firstStep = Math.min(lastStep - 1, ...lines.map((line) => line.points[0].step));
  const x = (step) => (LEFT + ((step - firstStep) / (lastStep - firstStep)) * (WIDTH - LEFT - RIGHT)).toFixed(1);
  const y = (value) => (TOP + Math.max(0, (ys.at(-1) - value) / (ys.at(-1) - ys[0])) * (HEIGHT - TOP - BOTTOM)).toFixed(1);
  const place = (line, point) => [x(point.step), y(point[line.key])];
  const caption = ({ key, label, newest }) =>
    `${label} ${newest[key] === null ? "not a number" : format(newest[key])}${newest.step < lastStep ? ` at step ${count(newest.step)}` : ""}`;

  return h("figure", {},
    h("figcaption", {}, h("b", {}, title), lines.map((line) => h("span", { class: `key ${line.key}` }, caption(line)))),
    svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title} up to step ${lastStep}` },
      ys.map((value) => [
        svg("line", { class: "grid", x1: LEFT, x2: WIDTH - RIGHT, y1: y(value), y2: y(value) }),
        svg("text", { x: LEFT - 6, y: y(value), dy: 4, "text-anchor": "end" }, value ? format(value) : "0"),
      ]),
      svg("text", { x: 0, y: HEIGHT - 5 }, "step"),
      ticks(firstStep, lastStep, 1).filter((step) => firstStep <= step && step <= lastStep).map((step) =>
        svg("text", { x: x(step), y: HEIGHT - 5, "text-anchor": "middle" }, count(step))),
      lines.map((line) =>
        svg("g", { class: line.key },
          svg("polyline", { points: line.points.map((each) => place(line, each)).join(" ") }),
          (line.points.length <= MAX_DOTS ? line.points : line.points.slice(-1)).map((each) => {
            const [cx, cy] = place(line, each);
            return svg("circle", { cx, cy, r: 2.2 });
          })))));
}
