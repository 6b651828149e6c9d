// What is on screen is kept in the address's hash, so that links and Back work.

const KEYS = ["view", "state", "tool", "search", "pages", "range", "job"];

export function route() {
  const given = new URLSearchParams(location.hash.slice(1));
  return Object.fromEntries(KEYS.map((key) => [key, given.get(key) ?? ""]));
}

/** The present address with these changes. An empty value removes its key. */
export function link(changes) {
  return `#${new URLSearchParams(Object.entries({ ...route(), ...changes }).filter(([, value]) => value))}`;
}

/** Another filter means another list, so it starts at its first page. */
export const filterLink = (changes) => link({ view: "", job: "", pages: "", ...changes });
