// Reads the end of a log, and then what is added to it.

import { Trouble, jobPath, noAnswer, open } from "./api.js";

export const KEPT_BYTES = 100_000;
export const SEE_ALL = "`asyncrunner logs` prints all of it.";
// A little more than is kept, which shows whether there is more.
const ASKED_BYTES = KEPT_BYTES + 1000;
// Beyond this, it is quicker to ask for the end again than to catch up.
const MOST_BYTES = 10 * KEPT_BYTES;

/**
 * Returns `{text, isCut}` when the answer has ended. With `query.follow`, that is when the attempt has, or has written
 * a lot; until then, `onGrowth` gets the same each time that there is more.
 */
export async function readTail(name, query, signal, onGrowth) {
  if (!jobPath(name)) throw new Trouble("not_possible", `A browser cannot ask for this name's log. ${SEE_ALL}`);
  const reader = (await open(`${jobPath(name)}/logs`, { ...query, tail: ASKED_BYTES }, signal)).body.getReader();
  let kept = new Uint8Array();
  let received = 0;
  while (received < MOST_BYTES) {
    if (query.follow) onGrowth(decoded(kept, received));
    const { done, value } = await reader.read().catch(noAnswer);
    if (done) break;
    kept = joined(kept, value).slice(-KEPT_BYTES);
    received += value.length;
  }
  reader.cancel();
  return decoded(kept, received);
}

function joined(first, second) {
  const both = new Uint8Array(first.length + second.length);
  both.set(first);
  both.set(second, first.length);
  return both;
}

function decoded(kept, received) {
  const text = new TextDecoder().decode(kept, { stream: true }); // the last character may not be whole yet
  const isCut = received > kept.length;
  // The cut may be in the middle of a character or a colour's code, so a short rest of a line is dropped.
  return { text: isCut ? text.replace(/^[^\r\n]{0,1000}[\r\n]/, "") : text, isCut };
}
