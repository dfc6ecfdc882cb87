// Draws each part when its data or the visitor's choices change.

import { allDevices, devicesView, isTroubled, meanLoad } from "./devices.js";
import { count, extraRows, faint, focusedKey, h, note, percent, show, unfolded } from "./dom.js";
import { jobTitle, jobView } from "./job.js";
import { jobGroups, jobsView } from "./jobs.js";
import { linksView } from "./links.js";
import { Log } from "./log.js";
import { names } from "./names.js";
import { signIn } from "./session.js";
import { ask, keepFresh, report, setPaused } from "./updates.js";

// They are found once, so that a late answer can still be drawn after a sign-out has taken them off the page.
const parts = new Map([...document.querySelectorAll("[id]")].map((each) => [`#${each.id}`, each]));
const $ = (id) => parts.get(id);
const data = {};
let chosen = "", log;

function drawSummary() {
  if (!data.devices || !data.jobs) return;
  const { devices } = data, load = meanLoad(devices), [running, queued] = jobGroups(data.jobs.jobs);
  const tile = (label, value, total) => h("div", { class: "card" }, h("dt", {}, label), h("dd", {}, value, total && faint(` of ${count(total)}`)));
  show($("#summary"),
    tile("Nodes ready", count(data.nodes.filter((each) => each.state === "ready").length), data.nodes.length),
    tile("Devices held", count(devices.filter((each) => each.team).length), devices.length),
    tile("Unhealthy devices", count(devices.filter(isTroubled).length)),
    tile("Mean load", load === null ? "–" : percent(load)),
    tile("Jobs running", count(running.length)),
    tile("Jobs waiting", count(queued.length)));
}

const drawJobs = () => data.jobs && show($("#jobs"), jobsView(data.jobs, $("#job-filter").value, chosen, focusedKey($("#jobs"))));
const drawDevices = () => data.devices && show($("#devices"), devicesView(data.devices, data.quotas, $("#node-filter").value));

function drawJob() {
  if (data.job) show($("#details"), jobView(data.job));
  else if (chosen) show($("#details"), jobTitle(names.get(chosen) ?? chosen), note(data.absence ?? "Waiting for the gateway."));
  else show($("#details"), note("A job's placement, curves and log appear here."));
}

function drawLinks() {
  if (!data.links) return;
  const [elements, paint] = linksView(data.links, $("#node-filter").value);
  show($("#links"), elements);
  paint?.($("#links").querySelector("canvas"));
}

async function loadJob() {
  const own = log, { after } = own, query = `id=${encodeURIComponent(chosen)}`;
  if (!chosen) return;
  try {
    const job = await ask(`job?${query}`);
    if (own !== log) return;
    data.job = job;
    drawJob();
    const part = await ask(`log?${query}&after=${after}`);
    if (own === log && after === own.after) own.add(part);
  } catch (error) {
    if (error.status !== 404) throw error;
    if (own !== log) return;
    Object.assign(data, { job: undefined, absence: error.message });
    $("#log").hidden = true;
    drawJob();
  }
}

function choose(id) {
  chosen = id;
  data.job = data.absence = undefined;
  log = new Log(id);
  for (const list of ["placement", "ranks", "recoveries"]) extraRows.delete(list);
  drawJobs();
  drawJob();
}

function linkedJob() {
  try {
    return decodeURIComponent(location.hash.slice(1));
  } catch {
    return location.hash.slice(1);
  }
}

// On a narrow screen, a job that the visitor has asked for comes first.
function followLink() {
  choose(linkedJob());
  $("#parts").classList.toggle("linked", Boolean(chosen));
  if (chosen) revealJob();
}

function revealJob() {
  const { top } = $("#job").getBoundingClientRect();
  $("#job").focus({ preventScroll: true });
  if (top < 0 || top > innerHeight / 2) $("#job").scrollIntoView();
}

function start() {
  followLink();
  const refreshJob = keepFresh(2, loadJob);
  keepFresh(2, async () => {
    data.jobs = await ask("jobs");
    names.clear();
    for (const job of data.jobs.jobs) names.set(job.id, job.name);
    const first = !chosen && jobGroups(data.jobs.jobs).flat()[0];
    if (first) {
      history.replaceState(null, "", `#${encodeURIComponent(first.id)}`);
      choose(first.id);
      refreshJob();
    }
    [drawJobs, drawJob, drawDevices, drawSummary].forEach((draw) => draw());
    log.rename();
  });
  keepFresh(3, async () => {
    const { nodes, quotas } = await ask("nodes");
    Object.assign(data, { nodes, quotas, devices: allDevices(nodes) });
    drawDevices();
    drawSummary();
  });
  keepFresh(3, async () => report("health", (await ask("health")).problems.map((each) => `The head is not well: ${each}.`)));
  keepFresh(10, async () => {
    data.links = (await ask("links")).links;
    drawLinks();
  });
  addEventListener("hashchange", () => {
    followLink();
    refreshJob();
  });
}

$("#pause").addEventListener("click", () => {
  const paused = $("#pause").getAttribute("aria-pressed") !== "true";
  $("#pause").setAttribute("aria-pressed", paused);
  setPaused(paused);
});
$("#job-filter").addEventListener("input", drawJobs);
$("#node-filter").addEventListener("input", () => [drawDevices, drawLinks].forEach((draw) => draw()));
$("#parts").addEventListener("click", ({ target }) => {
  const { more, fold } = target.dataset;
  if (more) extraRows.set(more, 2 * (extraRows.get(more) ?? 0) + 20);
  if (fold && !unfolded.delete(fold)) unfolded.add(fold);
  if (more || fold) [drawJobs, drawJob, drawDevices, drawLinks].forEach((draw) => draw());
  if (chosen && target.closest("a")?.hash === location.hash) revealJob();
});

signIn(start);
