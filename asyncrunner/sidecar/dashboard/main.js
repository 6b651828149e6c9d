// Shows the view that the address names, and polls the sidecar for changes.

import { Trouble, forgetToken, get, hasToken, keepToken, now } from "./api.js";
import { chart } from "./chart.js";
import { byId, html, patch } from "./dom.js";
import { moment, printable } from "./format.js";
import { job } from "./job.js";
import { list } from "./list.js";
import { log } from "./log.js";
import { report } from "./report.js";
import { link, route } from "./route.js";
import { drawStatus } from "./status.js";

const POLL_MS = 1000;
const PATIENCE_MS = 8000;

// Each part has show(), tick(hasChanged) and stop().
const VIEWS = { overview: [chart, list], job: [job, log], report: [report] };

let shown = null;
let status = null; // null until the sidecar has let us in
let answeredAt = null;
let placeInOverview = null;
let pollTimer;
let isPolling = false;

function showRoute() {
  const { view, job: name } = route();
  const wanted = status && (name ? "job" : view === "report" ? "report" : "overview");
  const previous = shown;
  shown = wanted;
  if (previous && previous !== shown) leave(previous);
  document.title = name ? `${printable(name)} · asyncrunner` : "asyncrunner";
  patch(byId("views"), shown && [tab("Overview", "", shown !== "report"), tab("Tools", "report", shown === "report")]);
  if (!shown) return;
  byId(shown).hidden = false;
  drawStatus(status);
  for (const part of VIEWS[shown]) part.show();
  if (previous && previous !== shown) arrive(shown);
}

const tab = (title, view, isCurrent) =>
  html("a", { href: link({ view, job: "" }), "aria-current": isCurrent && "page" }, title);

function leave(view) {
  if (view === "overview") placeInOverview = { top: scrollY, focused: document.activeElement };
  for (const part of VIEWS[view]) part.stop();
  byId(view).hidden = true;
}

function arrive(view) {
  const place = view === "overview" ? placeInOverview : null;
  (place?.focused.isConnected ? place.focused : byId(view).querySelector("h1")).focus({ preventScroll: true });
  scrollTo(0, place?.top ?? 0);
}

async function poll() {
  clearTimeout(pollTimer);
  if (isPolling || document.hidden || !byId("sign-in").hidden) return;
  isPolling = true;
  try {
    accept(await get("status", {}, AbortSignal.timeout(PATIENCE_MS)));
  } catch (error) {
    if (!(error instanceof Trouble)) throw error;
    if (error.code === "unauthorized") askForToken();
    else showOutage(error);
  } finally {
    isPolling = false;
    pollTimer = setTimeout(poll, POLL_MS);
  }
}

function accept(latest) {
  // Not the event id alone: pruning changes the counts without an event.
  const hasChanged = JSON.stringify(latest) !== JSON.stringify(status);
  status = latest;
  answeredAt = now();
  showConnection("Live", "succeeded");
  if (!shown) return showRoute();
  drawStatus(status);
  for (const part of VIEWS[shown]) part.tick(hasChanged);
}

function showOutage(error) {
  const problem = error.code === "no_answer" ? error.message : `The sidecar reports: ${error.message}.`;
  const age = answeredAt && shown ? ` This is how things stood at ${moment(answeredAt)}.` : "";
  showConnection("Offline", "failed", `${problem}${age} Trying again…`);
}

function showConnection(word, colour, outage) {
  byId("connection").className = `badge is-${colour}`;
  patch(byId("connection"), word);
  patch(byId("outage"), outage);
}

function askForToken() {
  patch(byId("token-error"), hasToken() && "The sidecar refused that token.");
  forgetToken();
  status = null;
  showRoute();
  showConnection("Locked", "paused");
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  byId("sign-in").hidden = false;
  byId("token").focus();
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  keepToken(byId("token").value.trim());
  event.target.reset();
  event.target.hidden = true;
  showConnection("Connecting", "waiting");
  poll();
});

history.scrollRestoration = "manual"; // the browser would do it before the view is there
addEventListener("hashchange", showRoute);
document.addEventListener("visibilitychange", poll);
poll();
