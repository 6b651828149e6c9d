// The counts by state, each backend's health, and what those mean for a job.

import { byId, empty, html, patch } from "./dom.js";
import { count, moment, plural } from "./format.js";
import { filterLink, route } from "./route.js";

let current = null;

/** Its counts are those of the chosen tool. */
export const currentStatus = () => current;

/** In words, or null if the backend answers. */
export function troubleOf(name) {
  const troubled = current.backends.find((each) => each.name === name && each.problem);
  if (!troubled) return null;
  const words = troubled.needs_login ? "needs a login" : troubled.needs_repair ? "needs repair" : "does not answer";
  return `backend ${name} ${words}: ${troubled.problem}`;
}

/** A job that merely stands in line has no reason of its own. */
export function reasonOf({ state, reason, backend }) {
  if (reason || state !== "waiting") return reason;
  if (!backend) return "waiting for its turn";
  return troubleOf(backend) ? `waiting for ${backend} to be back` : `waiting for its turn on backend ${backend}`;
}

export function drawStatus(status) {
  const { counts, backends } = (current = status);
  patch(byId("counts"), Object.entries(counts).map(tile));
  // Those in trouble first, since a long list scrolls.
  const sorted = [...backends].sort((a, b) => !a.problem - !b.problem || a.name.localeCompare(b.name));
  patch(byId("backends"), sorted.length ? html("ul", {}, sorted.map(health)) : empty("None has been used yet."));
}

function tile([state, number]) {
  const isChosen = route().state === state;
  return html(
    "a",
    { class: `tile is-${state}`, href: filterLink({ state: isChosen ? "" : state }), "aria-current": isChosen },
    html("span", { class: "label" }, state),
    html("strong", { class: !number && "muted" }, count(number)),
  );
}

function health({ name: backend, handler, problem, since, needs_repair, needs_login, bad_nodes = [] }) {
  const name = handler ? `${backend} (${handler})` : backend;
  const [word, colour] = !problem
    ? ["answering", "succeeded"]
    : needs_login || needs_repair
      ? [needs_login ? "needs a login" : "needs repair", "failed"]
      : ["not answering", "paused"];
  return html(
    "li",
    { "data-key": name },
    html("strong", {}, name),
    html("span", { class: `badge is-${colour}` }, word),
    problem && html("p", { class: "muted" }, since && `Since ${moment(since)}: `, problem),
    bad_nodes.map(badNode),
  );
}

function badNode({ name, until, failed_jobs }) {
  const why = `${plural(failed_jobs, "job")} failed there, while similar jobs succeed elsewhere`;
  return html("p", { class: "muted" }, `Avoiding node ${name} until ${moment(until)}: ${why}`);
}
