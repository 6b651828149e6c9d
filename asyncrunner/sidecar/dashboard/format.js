// Numbers, times and users' text, in the words and units of the command line.

// Control characters, those that reverse the text's direction, and halves of a surrogate pair.
const ACTIVE = /[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]/gu;
const SHORT_ESCAPES = { "\n": "\\n", "\r": "\\r", "\t": "\\t" };

export const LIVE_STATES = ["waiting", "queued", "running"];

export const CAUSE_IN_WORDS = {
  memory: "ran out of memory",
  gpu_memory: "ran out of GPU memory",
  walltime: "ran out of time",
  disk: "ran out of disk space",
  node_failure: "lost its node",
  preempted: "was preempted",
  cancelled: "was cancelled",
  rejected: "was rejected",
  lost: "vanished without a result",
  error: "failed with an error",
  transient: "met a transient fault",
  stalled: "stalled",
  checkpointed: "checkpointed",
};

export function printable(text, keep = "") {
  return text.replace(ACTIVE, (character) => {
    if (keep.includes(character)) return character;
    const hex = character.charCodeAt(0).toString(16);
    return SHORT_ESCAPES[character] ?? (hex.length > 2 ? `\\u${hex}` : `\\x${hex.padStart(2, "0")}`);
  });
}

export const count = (number) => number.toLocaleString("en-US");

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const shortened = (text, length) => (text.length <= length ? text : `${text.slice(0, length - 1)}…`);

/** Long names mostly differ at their ends, so it is the middle that goes. */
export const shortName = (name) => (name.length <= 100 ? name : `${name.slice(0, 39)}…${name.slice(-60)}`);

export function size(mib) {
  const [unit, scale] = mib >= 2 ** 20 ? ["T", 2 ** 20] : mib >= 2 ** 10 ? ["G", 2 ** 10] : ["M", 1];
  return `${Number((mib / scale).toFixed(2))}${unit}`;
}

export function duration(seconds) {
  if (seconds < 10) return `${Number(Math.max(0, seconds).toFixed(1))}s`;
  let text = "";
  let rest = Math.round(seconds);
  for (const [unit, scale] of Object.entries({ d: 86400, h: 3600, m: 60, s: 1 })) {
    if (rest >= scale) text += `${Math.floor(rest / scale)}${unit}`;
    rest %= scale;
  }
  return text;
}

/** An estimate, without the digits that would only pretend. */
export function roughly(seconds) {
  const unit = seconds < 60 ? 5 : seconds < 3600 ? 60 : seconds < 86400 ? 600 : 3600;
  return duration(Math.max(1, Math.round(seconds / unit)) * unit);
}

const twoDigits = (number) => String(number).padStart(2, "0");

export function day(time) {
  const date = new Date(time * 1000);
  return [date.getFullYear(), date.getMonth() + 1, date.getDate()].map(twoDigits).join("-");
}

export const clock = (time) => new Date(time * 1000).toTimeString().slice(0, 8);

export const moment = (time) => `${day(time)} ${clock(time)}`;

export function commandLine({ command }) {
  const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);
  return typeof command === "string" ? command : command.map(quoted).join(" ");
}
