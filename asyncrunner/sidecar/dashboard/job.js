// One job's view.

import { askToCancel, askToRetry, canCancel, canRetry } from "./actions.js";
import { after } from "./after.js";
import { attemptsOf } from "./attempts.js";
import { badge, byId, empty, facts, failure, html, multiline, patch } from "./dom.js";
import { Feed } from "./feed.js";
import { LIVE_STATES, commandLine, moment, printable } from "./format.js";
import { keepingLogInView, log } from "./log.js";
import { fetchJob, fetchDisplayNames } from "./records.js";
import { filterLink, link, route } from "./route.js";
import { reasonOf, troubleOf } from "./status.js";

const RESOURCES = ["cores", "memory", "walltime", "disk", "gpus"];

let shown = null;

const feed = new Feed({
  async fetch(signal) {
    const name = route().job;
    const [record, displayNames] = await Promise.all([fetchJob(name, signal), fetchDisplayNames([name], signal)]);
    return { record, displayName: displayNames.get(name) };
  },
  draw: (answer) => keepingLogInView(() => draw(answer)),
  drawError: (error) => drawOnly(failure(error)),
  maxAgeMs: () => (LIVE_STATES.includes(shown?.record.state) ? 2000 : Infinity),
});

export const job = {
  show() {
    byId("back").href = link({ view: "", job: "" });
    patch(byId("job-name"), route().job);
    drawOnly(empty("Loading…"));
    feed.load();
  },
  tick: (hasChanged) => feed.tick(hasChanged),
  stop: () => feed.stop(),
};

byId("retry").addEventListener("click", () => askToRetry(shown.record.name, shown.displayName, showChange));
byId("cancel").addEventListener("click", () => askToCancel(shown.record.name, shown.displayName, showChange));

function showChange() {
  if (byId("job").hidden) return; // the user has gone on meanwhile
  // The button is about to go, and the focus would go with it. The dialog keeps it until it has closed.
  setTimeout(() => byId("job-name").focus({ preventScroll: true }));
  feed.load();
}

function drawOnly(message) {
  shown = null;
  patch(byId("job-state"));
  patch(byId("job-facts"), message);
  for (const id of ["retry", "cancel", "job-attempts"]) byId(id).hidden = true;
  after.setJob(null);
  log.setJob(null);
}

function draw(answer) {
  const { record, displayName } = (shown = answer);
  document.title = `${printable(displayName)} · asyncrunner`;
  patch(byId("job-name"), displayName);
  patch(byId("job-state"), badge(record.state));
  patch(byId("job-facts"), summary(record, displayName));
  patch(byId("job-attempts"), html("header", {}, html("h2", {}, "Attempts")), attemptsOf(record));
  byId("job-attempts").hidden = false;
  byId("retry").hidden = !canRetry(record);
  byId("cancel").hidden = !canCancel(record);
  after.setJob(record);
  log.setJob(record);
}

function summary(record, displayName) {
  const { name, job: spec, tool, state, backend, attempts, submitted_at, adopted } = record;
  const command = commandLine(spec);
  const labels = Object.entries(spec.labels ?? {}).map(([key, value]) => `${key}=${value}`);
  const trouble = LIVE_STATES.includes(state) && troubleOf(backend);
  return facts([
    ["reason", reasonOf(record)],
    ["trouble", trouble && html("span", { class: "warning" }, trouble)],
    ["name", name !== displayName && name],
    ["command", command && html("pre", {}, multiline(command))],
    ["asks for", !attempts.length && request(spec)], // each attempt shows its own
    ["tool", tool && html("a", { href: filterLink({ tool, state: "", search: "" }) }, tool)],
    ["user", spec.user],
    ["folder", spec.cwd],
    ["labels", labels.join(", ")],
    ["variables", Object.keys(spec.env ?? {}).join(", ")], // their values may be secrets
    [adopted ? "adopted" : "submitted", moment(submitted_at)],
  ]);
}

function request(spec) {
  const given = RESOURCES.filter((key) => key in spec).map((key) => `${key} ${spec[key]}`);
  return given.join(", ") || "whatever its tool or destination gives";
}
