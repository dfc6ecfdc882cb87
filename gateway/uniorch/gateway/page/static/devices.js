// Devices by vendor, and the teams' quotas.

import {
  badge, bar, byName, count, faint, gibibytes, grouped, h, limited, matching, note, percent, plural, table, unfolded,
} from "./dom.js";
import { jobLink, names } from "./names.js";

export function meanLoad(devices) {
  const known = devices.filter((each) => each.load != null && !each.down);
  return known.length ? known.reduce((sum, each) => sum + each.load, 0) / known.length : null;
}

export const isTroubled = (device) => device.down || device.problem;

export const allDevices = (nodes) =>
  nodes.flatMap((node) => node.devices.map((device) => ({ ...device, node, down: node.state === "down" })));

function chips(devices) {
  const kinds = grouped(devices, (each) => each.chip + (each.emulated ? " (emulated)" : ""));
  return [...kinds].map(([chip, each]) => `${count(each.length)} × ${chip}`).join(", ");
}

function loadBar(devices) {
  const load = meanLoad(devices);
  return h("span", { class: "progress" }, load === null ? faint("load unknown") : [bar(load), `${percent(load)} load`]);
}

const health = (device) => (device.down ? "its node is down" : device.problem || "healthy");

function cell(device) {
  const kind = isTroubled(device) ? "troubled" : device.team ? "held" : "free";
  const title = `${device.id}: ${health(device)}, ${device.team ? `held by ${names.get(device.job) ?? device.team}` : "free"}`;
  return h("i", { class: `cell ${kind}`, title }, kind === "troubled" && "!");
}

// Of another team's job, the visitor may know only the team.
const holder = (device, place) => (device.job ? jobLink(device.job, place) : `a job of team ${device.team}`);

function holders(devices, place) {
  const firsts = [...grouped(devices.filter((each) => each.team), (each) => each.job || each.team).values()].map(([first]) => first);
  return firsts.length > 0 && h("div", { class: "holders faint" }, firsts.map((each, index) => [index > 0 && ", ", holder(each, place)]));
}

const deviceRow = (device) => [
  device.id,
  device.team ? holder(device, device.id) : faint("free"),
  device.load == null ? faint("unknown") : percent(device.load),
  `${device.used_memory === undefined ? "" : `${gibibytes(device.used_memory)} of `}${gibibytes(device.memory)} GiB`,
  health(device),
];

function nodeRow(vendor, node, devices) {
  const key = `${vendor} ${node.name}`, open = unfolded.has(key);
  const problems = grouped(devices.filter((each) => each.problem), (each) => each.problem);
  const held = `${devices.filter((each) => each.team).length} of ${devices.length} held`;
  return h("li", {},
    h("div", { class: "node" },
      h("span", {},
        h("button", { class: "fold", "data-fold": key, "data-key": key, "aria-expanded": open }, node.name),
        node.state !== "ready" && badge(node.state)),
      faint(chips(devices)),
      h("span", { class: "cells", role: "img", "aria-label": held }, devices.slice(0, 128).map(cell)),
      loadBar(devices)),
    !open && holders(devices, key),
    node.reason && h("div", { class: "reason" }, node.reason),
    [...problems].map(([problem, each]) => h("div", { class: "reason bad" }, `${each.map((one) => one.id).join(", ")}: ${problem}`)),
    open && table(["Device", "Held by", "Load", "Memory", "Health"], devices.map(deviceRow)));
}

function vendorView(vendor, devices) {
  const concern = ([node, own]) => (own.some(isTroubled) ? 2 : node.state !== "ready");
  const nodes = [...grouped(devices, (each) => each.node)];
  nodes.sort((a, b) => concern(b) - concern(a) || byName(a[0].name, b[0].name));
  const troubled = devices.filter(isTroubled).length;
  return h("div", { class: "vendor" },
    h("div", { class: "line" },
      h("h3", {}, vendor, " ",
        faint(`${count(devices.filter((each) => each.team).length)} of ${plural(devices.length, "device")} held`), " ",
        h("span", { class: `badge ${troubled ? "failed" : "succeeded"}` }, troubled ? `${count(troubled)} unhealthy` : "healthy")),
      loadBar(devices)),
    h("div", {}, nodes.length > 4 && note(chips(devices))),
    limited(`vendor ${vendor}`, nodes, 4, (shown) => h("ul", {}, shown.map(([node, own]) => nodeRow(vendor, node, own)))));
}

export function devicesView(devices, quotas, query) {
  const found = matching(query, devices, (each) => [each.id, each.chip, each.vendor, each.team, names.get(each.job), each.node.state]);
  if (!found.length) return note(devices.length ? "No device matches." : "No node has joined. Start one with uniorch serve hal.");
  const vendors = [...grouped(found, (each) => each.vendor)].sort((a, b) => b[1].length - a[1].length || byName(a[0], b[0]));
  const teams = matching(query, quotas, (each) => [each.team, each.chip]).filter((each) => each.share || "limit" in each);
  return [
    vendors.map(([vendor, own]) => vendorView(vendor, own)),
    h("p", { class: "legend faint" },
      [["held"], ["free"], ["troubled", "unhealthy"]].map(([kind, word]) =>
        h("span", {}, h("i", { class: `cell ${kind}`, "aria-hidden": "true" }, word && "!"), word ?? kind))),
    teams.length > 0 && [
      h("h3", {}, "Quotas"),
      limited("quotas", teams, 6, (shown) =>
        table(["Team", "Chip", "Holds", "Sure of", "At most"],
          shown.map((each) => [each.team, each.chip, each.used, each.share, each.limit ?? faint("no limit")]))),
    ],
  ];
}
