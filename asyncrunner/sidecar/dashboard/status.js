// The counts by state, and each backend's health.

import { byId, empty, html, patch } from "./dom.js";
import { count, moment } from "./format.js";
import { filterLink, route } from "./route.js";

export function drawStatus({ counts, backends }) {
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

function health({ name: backend, handler, problem, since, needs_repair }) {
  const name = handler ? `${backend} (${handler})` : backend;
  const [word, colour] = !problem
    ? ["answering", "succeeded"]
    : needs_repair
      ? ["needs repair", "failed"]
      : ["not answering", "paused"];
  return html(
    "li",
    { "data-key": name },
    html("strong", {}, name),
    html("span", { class: `badge is-${colour}` }, word),
    problem && html("p", { class: "muted" }, since && `Since ${moment(since)}: `, problem),
  );
}
