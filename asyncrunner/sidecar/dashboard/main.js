// Shows the view that the address names, and polls the sidecar for changes.

import { after } from "./after.js";
import { Trouble, forgetToken, get, hasToken, keepToken, now } from "./api.js";
import { chart } from "./chart.js";
import { byId, html, patch } from "./dom.js";
import { moment, printable } from "./format.js";
import { groups } from "./groups.js";
import { job } from "./job.js";
import { list } from "./list.js";
import { log } from "./log.js";
import { peaks } from "./peaks.js";
import { progress } from "./progress.js";
import { report } from "./report.js";
import { link, route } from "./route.js";
import { drawStatus } from "./status.js";

const POLL_MS = 1000;
const PATIENCE_MS = 8000;

// Each part has show(), tick(hasChanged) and stop().
const VIEWS = { overview: [progress, groups, chart, peaks, list], job: [job, after, log], report: [report] };

let shown = null;
let status = null; // null until the sidecar has let us in
let countedTool = ""; // whose jobs the status counts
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
  byId("sign-out").hidden = !(shown && hasToken());
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  if (!shown) return;
  byId(shown).hidden = false;
  drawStatus(status);
  for (const part of VIEWS[shown]) part.show();
  if (previous && (previous !== shown || shown === "job")) arrive(shown);
}

const tab = (title, view, isCurrent) =>
  html("a", { href: link({ view, job: "" }), "aria-current": isCurrent && "page" }, title);

function leave(view) {
  if (view === "overview") placeInOverview = { top: scrollY, focused: document.activeElement, tool: countedTool };
  for (const part of VIEWS[view]) part.stop();
  byId(view).hidden = true;
}

function arrive(view) {
  const place = view === "overview" && placeInOverview?.tool === route().tool ? placeInOverview : null;
  (place?.focused.isConnected ? place.focused : byId(view).querySelector("h1")).focus({ preventScroll: true });
  scrollTo(0, place?.top ?? 0);
}

// The other views must hear of every tool's changes.
const toolToCount = () => (route().job || route().view ? "" : route().tool);

async function poll() {
  clearTimeout(pollTimer);
  if (isPolling || document.hidden || !byId("sign-in").hidden) return;
  isPolling = true;
  const tool = toolToCount();
  try {
    accept(await get("status", { tool }, AbortSignal.timeout(PATIENCE_MS)), tool);
  } catch (error) {
    if (!(error instanceof Trouble)) throw error;
    if (error.code === "unauthorized") askForToken();
    else showOutage(error);
  } finally {
    isPolling = false;
    pollTimer = setTimeout(poll, tool === toolToCount() ? POLL_MS : 0);
  }
}

function accept(latest, tool) {
  // Not the event id alone: pruning changes the counts without an event.
  const hasChanged = JSON.stringify(latest) !== JSON.stringify(status);
  status = latest;
  countedTool = tool;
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

byId("sign-out").addEventListener("click", () => {
  forgetToken();
  history.replaceState(null, "", location.pathname);
  location.reload(); // which drops all that the page has been told
});

history.scrollRestoration = "manual"; // the browser would do it before the view is there
addEventListener("hashchange", () => {
  showRoute();
  if (toolToCount() !== countedTool) poll();
});
document.addEventListener("visibilitychange", poll);
poll();
