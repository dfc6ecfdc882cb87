// The running jobs, the queue, and those that have ended.

import { badge, bar, count, elapsed, faint, h, limited, matching, note, plural } from "./dom.js";
import { jobLink, withLinks } from "./names.js";

const GROUPS = [
  ["Running", (job) => !job.ended_at && job.state !== "queued", (a, b) => b.device_count - a.device_count, 6],
  ["Queue", (job) => job.state === "queued", (a, b) => b.priority - a.priority || a.submitted_at - b.submitted_at, 6],
  ["Ended lately", (job) => job.ended_at, (a, b) => b.ended_at - a.ended_at, 3],
];

export const jobGroups = (jobs) => GROUPS.map(([, belongs, order]) => jobs.filter(belongs).sort(order));

export function age(job, now) {
  if (job.ended_at) return `${elapsed(now - job.ended_at)} ago`;
  return job.state === "queued" || !job.started_at
    ? `waiting ${elapsed(now - (job.queued_at || job.submitted_at))}`
    : `for ${elapsed(now - job.started_at)}`;
}

function row(job, now, chosen) {
  const facts = [job.team, job.user, job.priority && `priority ${job.priority}`];
  facts.push(job.device_count && plural(job.device_count, "device"), age(job, now));
  return h("li", { class: job.id === chosen ? "chosen" : undefined },
    h("div", { class: "line" }, jobLink(job.id, "row", job.id === chosen), badge(job.state)),
    h("div", { class: "line" },
      faint(facts.filter(Boolean).join(" · ")),
      job.step > 0 && h("span", { class: "progress" }, bar(job.step / job.steps), `${count(job.step)} / ${count(job.steps)}`)),
    job.reason && h("div", { class: "reason" }, withLinks(job.reason, job.id)));
}

// The row that holds the link with the `focused` key stays, even if the list's order would hide it.
export function jobsView({ jobs, now }, query, chosen, focused = "") {
  const found = matching(query, jobs, (job) => [job.name, job.id, job.team, job.user, job.state]);
  if (!found.length) return note(jobs.length ? "No job matches." : "No jobs yet. Start one with uniorch submit or uniorch run.");
  return jobGroups(found).map((group, index) => {
    const [title, , , first] = GROUPS[index];
    return h("div", {}, group.length > 0 && [
      h("h3", {}, title, " ", faint(count(group.length))),
      limited(title, group, first,
        (shown) => h("ul", { class: "jobs" }, shown.map((job) => row(job, now, chosen))),
        (job) => focused.includes(job.id)),
    ]);
  });
}
