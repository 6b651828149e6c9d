// One job's view.

import { offerActions } from "./actions.js";
import { Trouble, get, jobPath } from "./api.js";
import { attemptsOf } from "./attempts.js";
import { badge, byId, empty, facts, failure, html, multiline, patch } from "./dom.js";
import { Feed } from "./feed.js";
import { LIVE_STATES, commandLine, moment } from "./format.js";
import { log } from "./log.js";
import { filterLink, link, route } from "./route.js";

let isLive = false;

const feed = new Feed({
  fetch: (signal) => fetchJob(route().job, signal),
  draw,
  drawError: (error) => drawOnly(failure(error)),
  maxAgeMs: () => (isLive ? 2000 : Infinity),
});

export const job = {
  show() {
    byId("back").href = link({ view: "", job: "" });
    patch(byId("job-name"), route().job);
    drawOnly(empty("Loading…"));
    feed.load();
  },
  tick: (hasChanged) => feed.tick(hasChanged),
  stop() {
    feed.stop();
    offerActions(null);
  },
};

async function fetchJob(name, signal) {
  if (jobPath(name)) return get(jobPath(name), {}, signal);
  let cursor = null;
  do {
    const page = await get("jobs", { search: name, cursor, limit: 1000 }, signal);
    const found = page.jobs.find((each) => each.name === name);
    if (found) return found;
    cursor = page.next;
  } while (cursor);
  throw new Trouble("unknown_job", `there is no job '${name}'`);
}

function drawOnly(message) {
  isLive = false;
  patch(byId("job-state"));
  patch(byId("job-facts"), message);
  byId("job-attempts").hidden = true;
  offerActions(null);
  log.setJob(null);
}

function draw(record) {
  isLive = LIVE_STATES.includes(record.state);
  patch(byId("job-state"), badge(record.state));
  patch(byId("job-facts"), summary(record));
  patch(byId("job-attempts"), html("header", {}, html("h2", {}, "Attempts")), attemptsOf(record));
  byId("job-attempts").hidden = false;
  offerActions(record, () => feed.load());
  log.setJob(record);
}

function summary({ job: spec, tool, reason, submitted_at, adopted }) {
  const command = commandLine(spec);
  const labels = Object.entries(spec.labels ?? {}).map(([key, value]) => `${key}=${value}`);
  return facts([
    ["reason", reason],
    ["command", command && html("pre", {}, multiline(command))],
    ["tool", tool && html("a", { href: filterLink({ tool, state: "", search: "" }) }, tool)],
    ["user", spec.user],
    ["folder", spec.cwd],
    ["labels", labels.join(", ")],
    ["variables", Object.keys(spec.env ?? {}).join(", ")], // their values may be secrets
    [adopted ? "adopted" : "submitted", moment(submitted_at)],
  ]);
}
