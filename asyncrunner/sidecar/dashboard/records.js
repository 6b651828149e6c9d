// Asking about jobs by their names.

import { Trouble, get, jobPath, post } from "./api.js";

export async function fetchJob(name, signal) {
  if (jobPath(name)) return get(jobPath(name), {}, signal);
  let cursor = null;
  do {
    const page = await get("jobs", { search: name, cursor, limit: 1000 }, signal);
    const found = page.jobs.find((each) => each.name === name);
    if (found) return found;
    cursor = page.next;
  } while (cursor);
  throw new Trouble("unknown_job", `there is no job '${name}'`);
}

/** A Map from each name to what is shown for it: for a job that was given none, the telling part of its command. */
export async function fetchDisplayNames(names, signal) {
  return new Map(names.length ? Object.entries((await post("display-names", { names }, signal)).display_names) : []);
}
