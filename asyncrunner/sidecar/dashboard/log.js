// The end of an attempt's output.

import { Trouble, jobPath, noAnswer, open } from "./api.js";
import { byId, html, multiline, patch } from "./dom.js";
import { Feed } from "./feed.js";
import { LIVE_STATES, count } from "./format.js";

const MOST_READ_MIB = 16;
const KEPT_CHARACTERS = 100_000;
const SEE_ALL = "`asyncrunner logs` prints all of it.";

const pane = byId("log");
const attemptChoice = byId("log-attempt");
const streamChoice = byId("log-stream");

let job = null;
let chosenNumber = null; // until the user chooses, it is the last that ran
let isBeyondReach = false; // reading again would give the same part
let heldBack = null;

const started = () => job?.attempts.filter((each) => each.started_at) ?? [];
const attempt = () => started().find((each) => each.number === chosenNumber) ?? started().at(-1);
const isGrowing = () => LIVE_STATES.includes(job?.state) && attempt() && !attempt().ended_at;
const version = () => attempt() && `${attempt().number} ${attempt().ended_at} ${attempt().cause} ${job.state}`;

const feed = new Feed({
  async fetch(signal) {
    if (!jobPath(job.name)) throw new Trouble("not_possible", `A browser cannot ask for this name's log. ${SEE_ALL}`);
    const query = { stream: streamChoice.value, attempt: attempt().number };
    return readEnd(await open(`${jobPath(job.name)}/logs`, query, signal));
  },
  draw,
  drawError: (error) => drawOnly(error.message),
  maxAgeMs: () => (isGrowing() && !isBeyondReach ? 2000 : Infinity),
});

export const log = {
  show() {}, // it waits for the job's record
  setJob(record) {
    const [numberBefore, versionBefore] = [attempt()?.number, version()];
    job = record;
    byId("job-log").hidden = !attempt();
    if (!attempt()) {
      chosenNumber = null;
      return feed.stop();
    }
    patch(attemptChoice, started().map(({ number }) => html("option", { value: number }, `Attempt ${number}`)));
    attemptChoice.value = attempt().number;
    if (attempt().number !== numberBefore) loadAnother();
    else if (version() !== versionBefore) feed.load();
  },
  tick: () => attempt() && feed.tick(false),
  stop: () => log.setJob(null),
};

attemptChoice.addEventListener("change", () => {
  chosenNumber = Number(attemptChoice.value);
  loadAnother();
});
streamChoice.addEventListener("change", loadAnother);
document.addEventListener("selectionchange", () => heldBack && draw(heldBack));

function loadAnother() {
  drawOnly("Loading…");
  feed.load();
}

async function readEnd(response) {
  const reader = response.body.getReader();
  const decoder = new TextDecoder();
  const end = { text: "", isCut: false, isIncomplete: false };
  for (let bytes = 0; ; ) {
    const { done, value } = await reader.read().catch(noAnswer);
    if (!done && bytes >= MOST_READ_MIB * 2 ** 20) {
      reader.cancel();
      return { ...end, isIncomplete: true };
    }
    const text = end.text + decoder.decode(value, { stream: !done });
    end.isCut ||= text.length > KEPT_CHARACTERS;
    end.text = text.slice(-KEPT_CHARACTERS);
    if (done) return end;
    bytes += value.length;
  }
}

function drawOnly(note) {
  heldBack = null;
  isBeyondReach = false;
  patch(pane);
  patch(byId("log-note"), note);
}

function draw(end) {
  const text = multiline(end.text);
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && selection.containsNode(pane, true);
  // A selection survives additions to the text, but not the loss of its start.
  heldBack = isSelected && !text.data.startsWith(pane.textContent) ? end : null;
  if (heldBack) return;
  const wasAtEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 8;
  isBeyondReach = end.isIncomplete;
  patch(pane, end.text && text);
  patch(byId("log-note"), noteOn(end));
  if (wasAtEnd && !isSelected) pane.scrollTop = pane.scrollHeight;
}

function noteOn({ text, isCut, isIncomplete }) {
  if (isIncomplete) return `Cut: only the first ${MOST_READ_MIB} MiB were read, so this is not its end. ${SEE_ALL}`;
  if (isCut) return `Cut: these are its last ${count(KEPT_CHARACTERS)} characters. ${SEE_ALL}`;
  return !text && `Nothing was written to ${streamChoice.value}${isGrowing() ? " so far" : ""}.`;
}
