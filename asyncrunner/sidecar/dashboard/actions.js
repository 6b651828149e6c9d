// Retry and cancel, each behind a dialog.

import { Trouble, post } from "./api.js";
import { byId, patch } from "./dom.js";
import { LIVE_STATES, shortened } from "./format.js";

let job = null;
let afterwards = null;

/** Shows the buttons that fit the job, or none for null. */
export function offerActions(record, onDone) {
  job = record;
  afterwards = onDone;
  byId("retry").hidden = !["paused", "failed", "cancelled"].includes(job?.state) || job.adopted;
  byId("cancel").hidden = ![...LIVE_STATES, "paused"].includes(job?.state);
  if (!job) for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}

function connect(action, optionsFrom) {
  const dialog = byId(`${action}-dialog`);
  const form = dialog.querySelector("form");
  const refusal = dialog.querySelector(".error");
  let isSending = false;

  byId(action).addEventListener("click", () => {
    form.reset();
    patch(refusal);
    patch(dialog.querySelector(".subject"), shortened(job.name, 100));
    dialog.showModal();
  });
  dialog.querySelector(".dismiss").addEventListener("click", () => dialog.close());
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (isSending) return;
    isSending = true;
    try {
      await post(action, { names: [job.name], ...optionsFrom(form) });
      dialog.close();
      byId("job-name").focus(); // the button is about to go
      afterwards?.();
    } catch (error) {
      if (!(error instanceof Trouble)) throw error;
      patch(refusal, error.message);
    } finally {
      isSending = false;
    }
  });
}

connect("retry", (form) => ({
  resources: Object.fromEntries([...new FormData(form)].filter(([, value]) => value.trim())),
}));
// There is no need to wait until the job is gone: its view follows it there.
connect("cancel", () => ({ timeout: 0 }));
