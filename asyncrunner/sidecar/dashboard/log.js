// The end of an attempt's output, followed as it grows.

import { byId, html, patch } from "./dom.js";
import { Feed } from "./feed.js";
import { LIVE_STATES } from "./format.js";
import { troubleOf } from "./status.js";
import { KEPT_BYTES, SEE_ALL, readTail } from "./tail.js";
import { asOnATerminal } from "./terminal.js";

const GATHERING_MS = 150; // what is written at once may arrive in several pieces
const HELD_BACK = "There is more. It is shown once you are at the end, with nothing selected.";

const card = byId("job-log");
const pane = byId("log");
const attemptChoice = byId("log-attempt");
const streamChoice = byId("log-stream");

let job = null;
let chosenNumber = null; // null for the latest
let hasShownText = false;
let heldBack = null;
let gathered = null;

const started = () => job?.attempts.filter((each) => each.started_at) ?? [];
const attempt = () => started().find((each) => each.number === chosenNumber) ?? started().at(-1);
const isGrowing = () => LIVE_STATES.includes(job?.state) && attempt() && !attempt().ended_at && !attempt().cause;
const version = () => attempt() && `${attempt().number} ${attempt().ended_at} ${attempt().cause} ${job.state}`;

const feed = new Feed({
  fetch(signal) {
    const query = { stream: streamChoice.value, attempt: attempt().number, follow: isGrowing() };
    return readTail(job.name, query, signal, drawSoon);
  },
  draw,
  drawError: (error) => drawOnly(error.message),
  // A log that could not be read may be within reach again later.
  maxAgeMs: () => (isGrowing() ? 1000 : feed.hasFailed ? 5000 : Infinity),
});

export const log = {
  show() {}, // it waits for the job's record
  setJob(record) {
    const [numberBefore, versionBefore] = [attempt()?.number, version()];
    job = record;
    card.hidden = !attempt();
    if (!attempt()) return reset();
    drawAttemptChoice();
    if (attempt().number !== numberBefore) loadAnother();
    else if (version() !== versionBefore) feed.load();
  },
  tick: () => attempt() && feed.tick(false),
  stop: () => log.setJob(null),
};

/** Makes a change that may push the newest lines off the screen. If they were being watched, the page moves along. */
export function keepingLogInView(change) {
  const overhang = () => card.getBoundingClientRect().bottom - innerHeight;
  const wasWatched = hasShownText && (pane.firstChild ? pane : card).getBoundingClientRect().bottom <= innerHeight + 1;
  change();
  if (wasWatched && overhang() > 0) scrollBy(0, Math.ceil(overhang()));
}

attemptChoice.addEventListener("change", () => {
  chosenNumber = Number(attemptChoice.value) || null;
  drawAttemptChoice();
  loadAnother();
});
streamChoice.addEventListener("change", loadAnother);
document.addEventListener("selectionchange", () => heldBack && draw(heldBack));
pane.addEventListener("scroll", () => heldBack && isAtEnd() && draw(heldBack));
// Browsers allow six connections to a host, so a hidden tab must not hold one. The next tick takes it up again.
document.addEventListener("visibilitychange", () => document.hidden && isGrowing() && feed.stop());

function reset() {
  feed.stop();
  drawOnly();
  chosenNumber = null;
  hasShownText = false;
  streamChoice.value = "stderr";
}

function loadAnother() {
  drawOnly("Loading…");
  feed.load();
}

function drawAttemptChoice() {
  const latest = started().at(-1).number;
  patch(
    attemptChoice,
    html("option", { value: "latest" }, `Latest (attempt ${latest})`),
    started().map(({ number }) => html("option", { value: number }, `Attempt ${number}`)),
  );
  attemptChoice.value = chosenNumber ?? "latest";
  const trouble = isGrowing() && troubleOf(attempt().backend);
  patch(
    byId("log-warning"),
    attempt().number < latest && `The job has gone on to attempt ${latest}. Choose "Latest" to follow it.`,
    trouble && `This may be out of date: ${trouble}`,
  );
}

function drawOnly(note) {
  heldBack = gathered = null;
  patch(pane);
  patch(byId("log-note"), note);
}

function drawSoon(tail) {
  if (!tail.text && pane.firstChild) return; // it is being fetched again, and nothing has come yet
  if (!gathered) setTimeout(() => gathered && draw(gathered), GATHERING_MS);
  gathered = tail;
}

const isAtEnd = () => pane.scrollHeight - pane.scrollTop - pane.clientHeight < 8;

function draw(tail) {
  gathered = null;
  const spans = asOnATerminal(tail.text);
  const selection = getSelection();
  const isBeingRead = !isAtEnd() || (!selection.isCollapsed && selection.containsNode(pane, true));
  // A selection or a place in the text survives additions to it, but not the loss of its start.
  const onlyGrows = spans.map((span) => span.textContent).join("").startsWith(pane.textContent);
  heldBack = isBeingRead && !onlyGrows ? tail : null;
  if (heldBack) return patch(byId("log-note"), HELD_BACK);
  keepingLogInView(() => {
    patch(pane, spans);
    patch(byId("log-note"), noteOn(tail));
  });
  hasShownText ||= spans.length > 0;
  if (!isBeingRead) pane.scrollTop = pane.scrollHeight;
}

function noteOn({ text, isCut }) {
  if (isCut) return `Cut: this is its last ${KEPT_BYTES / 1000} kB. ${SEE_ALL}`;
  return !text && `Nothing was written to ${streamChoice.value}${isGrowing() ? " so far" : ""}.`;
}
