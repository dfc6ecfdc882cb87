// One job: where it runs, its curves, its devices' shares and its recoveries.

import { chart } from "./chart.js";
import { badge, bar, count, duration, elapsed, faint, figure, h, limited, median, note, percent, plural, table } from "./dom.js";
import { age } from "./jobs.js";
import { withLinks } from "./names.js";

function deviceList(job, ids) {
  const chips = [...new Set(ids.map((id) => job.chips[id]).filter(Boolean))];
  if (ids.length > 1) chips.push("tensor parallel");
  return [h("b", {}, ids.join(" ")), faint(chips.join(", "))];
}

function placement(job) {
  if (!job.replicas.length) {
    if (!job.devices.length) return note(job.ended_at ? "It holds no device now." : "It has no device yet.");
    return limited("placement", job.devices, 32, (ids) =>
      h("div", { class: "stages" }, ids.map((id) => h("div", { class: "stage" }, h("b", {}, id)))));
  }
  // The trainer keeps moving samples between replicas, so the newest step knows better than the plan.
  const live = job.samples.length === job.replicas.length;
  return limited("placement", job.replicas, 4, (replicas) =>
    h("div", { class: "replicas" }, replicas.map((replica, index) =>
      h("div", { class: "replica" },
        faint(`Replica ${index + 1} · ${plural(live ? job.samples[index] : replica.samples, "sample")}`),
        h("div", { class: "stages" }, replica.stages.map(([layers, ids]) =>
          h("div", { class: "stage" }, deviceList(job, ids), layers > 0 && faint(plural(layers, "layer")))))))));
}

function curves({ curve, evaluations }) {
  // A first step that compiles, or one that saves, would flatten all the others.
  const usual = Math.max(...["measured", "predicted"].map((key) => median(curve.map((each) => each[key] ?? 0))));
  return h("div", { class: "charts" },
    chart("Loss", [["loss", "training", curve], ["eval_loss", "evaluation", evaluations]], figure),
    chart("Step time", [["measured", "measured", curve], ["predicted", "predicted", curve]], duration, { fromZero: true, most: 2.5 * usual }));
}

function shares(job) {
  const row = (rank) => [
    [rank.device, " ", faint(job.chips[rank.device])],
    h("span", { class: "progress" }, bar(rank.share), percent(rank.share)),
    rank.waiting === null ? faint("unknown") : percent(rank.waiting),
    rank.mfu === null ? faint("unknown") : [percent(rank.mfu, 1), " ", faint(`of ${rank.mfu_source} peak`)],
  ];
  return [
    h("h3", {}, "Devices ", faint(`in step ${count(job.curve.at(-1).step)}`)),
    limited("ranks", job.ranks, 8, (shown) => table(["Device", "Share of the work", "Waiting", "MFU"], shown.map(row))),
  ];
}

function recoveries(job) {
  const row = (each) =>
    h("li", {},
      faint(`${elapsed(job.now - each.at)} ago, after step ${count(each.step)}: `),
      withLinks(each.cause, `recovery ${each.at}`), `. The job ${each.consequence}.`);
  return [
    h("h3", {}, "Recoveries and moves ", faint(`${count(job.interruptions.length)}, which took ${duration(job.lost_seconds)}`)),
    limited("recoveries", [...job.interruptions].reverse(), 3, (shown) => h("ul", {}, shown.map(row))),
  ];
}

export const jobTitle = (name, state) => h("div", { class: "title" }, h("h2", {}, h("bdi", {}, name)), state && badge(state));

export function jobView(job) {
  const facts = [
    job.id, job.team, job.user, age(job, job.now),
    job.steps && `step ${count(job.step)} of ${count(job.steps)}`,
    job.saved_step && `saved at ${count(job.saved_step)}`,
    job.attempt > 1 && `attempt ${job.attempt}`,
    job.preemptions && plural(job.preemptions, "preemption"),
    job.goodput !== null && `goodput ${percent(job.goodput, 1)}`,
    job.exit_status !== null && `exit status ${job.exit_status}`,
  ];
  const isTold = (failure) => failure === job.error || job.interruptions.some((each) => each.cause.includes(failure.slice(0, 300)));
  const failures = job.failures.filter((each) => !isTold(each)).slice(-3);
  return [
    jobTitle(job.name, job.state),
    h("div", {},
      note(facts.filter(Boolean).join(" · ")),
      job.reason && h("p", { class: "reason" }, withLinks(job.reason, "reason")),
      job.error && h("pre", { class: "alert", tabindex: 0 }, job.error),
      failures.map((each) => h("p", { class: "reason" }, `An attempt failed: ${each}`)),
      job.command.length > 0 && h("pre", { tabindex: 0, "aria-label": "Command" }, job.command.join(" "))),
    h("div", {}, job.curve.length > 0 && curves(job)),
    h("div", { class: "shares" }, job.ranks.length > 0 && shares(job)),
    h("div", {}, h("h3", {}, job.replicas.length && !job.devices.length ? "Last placement" : "Placement"), placement(job)),
    h("div", {}, limited("left out", job.left_out, 3, (shown) => shown.map(([id, why]) => note(`${id} is left out: ${why}`)))),
    h("div", { class: "recoveries" }, job.interruptions.length > 0 && recoveries(job)),
  ];
}
