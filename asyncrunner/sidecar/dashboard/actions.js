// Retry and cancel. The sidecar leaves a job as it is if it has changed meanwhile, and the user must hear of that.

import { get, post } from "./api.js";
import { Dialog } from "./dialog.js";
import { LIVE_STATES, count, plural, shortName } from "./format.js";
import { fetchJob } from "./records.js";

const NAMES_AT_ONCE = 5000;

const retryDialog = new Dialog("retry-dialog", { act: "Retry", acting: "Retrying…", dismiss: "Close" });
const cancelDialog = new Dialog("cancel-dialog", { act: "Cancel the job", acting: "Cancelling…", dismiss: "Keep it" });

export const canRetry = (job) => ["paused", "failed", "cancelled"].includes(job.state) && !job.adopted;

export const canCancel = (job) => [...LIVE_STATES, "paused"].includes(job.state);

const nothingDone = ({ state }) =>
  `Nothing was done: the job ${["succeeded", "failed"].includes(state) ? "has" : "is now"} ${state}.`;

export function askToRetry(name, displayName, afterwards) {
  retryDialog.ask(shortName(displayName), async (resources) => {
    // Asked first, since the answer to a retry does not show whose retry it was.
    const job = await fetchJob(name);
    if (!canRetry(job)) return nothingDone(job);
    await post("retry", { names: [name], resources });
    afterwards();
  });
}

export function askToCancel(name, displayName, afterwards) {
  cancelDialog.ask(shortName(displayName), async () => {
    // There is no need to wait until the job is gone: its view follows it there.
    const [job] = (await post("cancel", { names: [name], timeout: 0 })).jobs;
    if (["succeeded", "failed"].includes(job.state)) return nothingDone(job);
    afterwards();
  });
}

export function askToRetryGroup(group, tool, afterwards) {
  retryDialog.ask(plural(group.count, "job"), async (resources) => {
    const { groups } = await get("failure-groups", { tool });
    const stillFailed = new Set(groups.flatMap((each) => each.jobs));
    const names = group.jobs.filter((name) => stillFailed.has(name));
    let retried = 0;
    for (let start = 0; start < names.length; start += NAMES_AT_ONCE) {
      const { jobs } = await post("retry", { names: names.slice(start, start + NAMES_AT_ONCE), resources });
      retried += jobs.filter((job) => !job.adopted).length;
    }
    afterwards();
    if (retried === group.count) return null;
    const left = [
      names.length < group.count && `${count(group.count - names.length)} had changed meanwhile.`,
      retried < names.length && `${count(names.length - retried)} came by adoption, and cannot be retried.`,
    ];
    const done = retried ? `Retried ${count(retried)} of ${count(group.count)}.` : "Nothing was done.";
    return [done, ...left].filter(Boolean).join(" ");
  });
}
