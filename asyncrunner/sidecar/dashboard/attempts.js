// A job's attempts: on one time axis, and then each with its evidence and what was decided.

import { now } from "./api.js";
import { empty, facts, html } from "./dom.js";
import { CAUSE_IN_WORDS, LIVE_STATES, clock, duration, moment, plural, size } from "./format.js";

const RESOURCES = {
  cores: ["cores", String],
  memory_mb: ["memory", size],
  walltime_s: ["walltime", duration],
  disk_mb: ["disk", size],
  gpus: ["gpus", String],
};

export function attemptsOf(job) {
  if (!job.attempts.length) return empty(LIVE_STATES.includes(job.state) ? "None yet." : "It had none.");
  // One scale for all, so that growth shows.
  const mostMemory = Math.max(1, ...job.attempts.flatMap((each) => [each.memory_mb, each.peak_memory_mb]));
  return [timeline(job), html("ol", { class: "stories" }, job.attempts.map((each) => story(job, each, mostMemory)))];
}

const percent = (share) => `${(100 * Math.max(0, share)).toFixed(2)}%`;

const isUnderWay = (job, attempt) =>
  attempt === job.attempts.at(-1) && LIVE_STATES.includes(job.state) && !attempt.ended_at && !attempt.cause;

/** A word for how it went, and the class that colours it. */
function outcome(job, attempt) {
  if (attempt.cause) return [attempt.cause, `cause-${attempt.cause}`];
  if (isUnderWay(job, attempt)) return [job.state, `is-${job.state}`];
  const hasSucceeded = attempt.exit_code === 0 || (job.state === "succeeded" && attempt === job.attempts.at(-1));
  return hasSucceeded ? ["succeeded", "is-succeeded"] : ["ended", "is-waiting"];
}

function timeline(job) {
  const lanes = job.attempts.map((attempt) => {
    const queued = attempt.queued_at ?? attempt.started_at ?? attempt.ended_at;
    const ended = attempt.ended_at ?? (isUnderWay(job, attempt) ? now() : (attempt.started_at ?? queued));
    return { attempt, queued, started: attempt.started_at, ended };
  });
  const times = lanes.flatMap(({ queued, started, ended }) => [queued, started, ended]).filter(Boolean);
  if (!times.length) return null;
  const first = Math.min(...times);
  const span = Math.max(Math.max(...times) - first, 0.1);

  const stretch = (kind, from, to) =>
    html("span", {
      class: kind,
      title: `${kind} for ${duration(to - from)}, from ${moment(from)}`,
      style: `left: ${percent((from - first) / span)}; width: ${percent((to - from) / span)}`,
    });
  const lane = ({ attempt, queued, started, ended }) => {
    const [word, colour] = outcome(job, attempt);
    return html(
      "div",
      { class: `lane ${colour}` },
      html("span", { class: "muted" }, `#${attempt.number}`),
      html(
        "div",
        { class: "track" },
        queued && stretch("queued", queued, started ?? ended),
        started && stretch("running", started, ended),
      ),
      html("span", { class: "swatch" }, word),
    );
  };
  const marks = [clock(first), `+${duration(span / 2)}`, `+${duration(span)}`];
  return html(
    "div",
    { class: "timeline" },
    lanes.map(lane),
    html("div", { class: "lane muted" }, html("div", { class: "axis" }, marks.map((mark) => html("span", {}, mark)))),
    html("p", { class: "muted footnote" }, "Hatched while queued, solid while running."),
  );
}

function story(job, attempt, mostMemory) {
  const decision = job.adopted ? null : attempt.decision;
  const evidence = attempt.evidence.map(({ source, text }) =>
    html("pre", { class: "evidence" }, html("span", { class: "muted" }, `${source}: `), text),
  );
  return html(
    "li",
    { class: outcome(job, attempt)[1] },
    html("h3", { class: "swatch" }, headline(job, attempt)),
    facts([
      ["asked", `${request(attempt) || "for the defaults"} on ${attempt.destination}`],
      ["size from", attempt.sized_by],
      [attempt.started_at ? "ran" : "queued", attempt.external_id && place(attempt)],
      ["memory", (attempt.memory_mb || attempt.peak_memory_mb) && memoryBars(attempt, mostMemory)],
      ["exit code", attempt.exit_codes.join(", ")],
      ["evidence", evidence.length > 0 && evidence],
      ["note", decision?.notes.length > 0 && decision.notes.map((note) => html("p", {}, note))],
      ["rule", decision && rule(decision)],
      ["decision", decision?.rule && action(decision)],
    ]),
  );
}

function headline(job, attempt) {
  const { number, cause, certainty, started_at, ended_at } = attempt;
  if (isUnderWay(job, attempt)) return `Attempt ${number} is ${attempt.external_id ? job.state : "being submitted"}`;
  const inWords = attempt.bundle && cause === "preempted" ? "was interrupted" : CAUSE_IN_WORDS[cause];
  const fate = inWords ?? outcome(job, attempt)[0];
  const took = started_at && ended_at > started_at ? ` after ${duration(ended_at - started_at)}` : "";
  return `Attempt ${number} ${cause && certainty === "probable" ? "probably " : ""}${fate}${took}`;
}

function request(attempt) {
  const given = Object.entries(RESOURCES).filter(([field]) => attempt[field] !== null);
  return given.map(([field, [key, format]]) => `${key} ${format(attempt[field])}`).join(", ");
}

function place({ backend, external_id, bundle, cluster, node, started_at, queued_at, restarts }) {
  const parts = [
    bundle ? `in a bundle, ${backend} job ${bundle},` : `as ${backend} job ${external_id}`,
    cluster && `on cluster ${cluster}`,
    node && `on ${node}`,
    (started_at || queued_at) && `at ${moment(started_at || queued_at)}`,
    restarts && `(restarted ${plural(restarts, "time")} by the scheduler)`,
  ];
  return parts.filter(Boolean).join(" ");
}

function memoryBars({ memory_mb, peak_memory_mb, cause, ended_at }, most) {
  const bar = (kind, mib, words) => [
    html("span", { class: "muted" }, kind),
    html("div", { class: "track" }, mib > 0 && html("span", { class: kind, style: `width: ${percent(mib / most)}` })),
    html("span", {}, words),
  ];
  const unknown = ended_at || cause ? "not measured" : "not yet known";
  const peak = peak_memory_mb === null ? unknown : `${cause === "memory" ? "at least " : ""}${size(peak_memory_mb)}`;
  return html(
    "div",
    { class: "memory" },
    bar("request", memory_mb, memory_mb ? size(memory_mb) : "unset"),
    bar("peak", peak_memory_mb, peak),
  );
}

function rule(decision) {
  if (decision.rule) return html("code", {}, decision.rule);
  return decision.action === "fail" && `no ${decision.notes.length ? "other " : ""}rule matched, so the job ends here`;
}

function action(decision) {
  const changes = Object.entries(decision.changes).map(([field, change]) => {
    if (field === "delay_s") return `after ${duration(change)}`;
    const [key, format] = RESOURCES[field] ?? [field, String];
    const amount = (value) => (value === null ? "unset" : format(value));
    return `${key} ${amount(change.from)} → ${amount(change.to)}`;
  });
  const words = { retry: `try again: ${changes.join(", ") || "unchanged"}`, pause: "pause the job", fail: "give up" };
  return words[decision.action];
}
