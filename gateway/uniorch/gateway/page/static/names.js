// Jobs by name, as links, wherever their ids turn up.

import { h } from "./dom.js";

// The names of the jobs that the visitor may see, by id.
export const names = new Map();

// `place` tells this link from the job's others, so that the focus can follow it.
export const jobLink = (id, place, current) =>
  h("a", { href: `#${encodeURIComponent(id)}`, "data-key": `${place} ${id}`, "aria-current": current ? "true" : undefined },
    h("bdi", {}, names.get(id) ?? id));

export const withLinks = (text, place, isJob = (id) => names.has(id)) =>
  text.split(/\b([0-9a-f]{12})\b/).map((part, index) => (index % 2 && isJob(part) ? jobLink(part, place) : part));
