// Requests to the sidecar. Addresses are relative, so that a proxy may put it under a prefix.

const TOKEN_KEY = `asyncrunner token for ${location.pathname}`;
const TOLERATED_SKEW_S = 5;

let skew = 0;

/** `code` is one of the API's, or "no_answer". */
export class Trouble extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

/** By the sidecar's clock, since all other times are. */
export const now = () => Date.now() / 1000 + skew;

export const hasToken = () => sessionStorage.getItem(TOKEN_KEY) !== null;

export const keepToken = (token) => sessionStorage.setItem(TOKEN_KEY, token);

export const forgetToken = () => sessionStorage.removeItem(TOKEN_KEY);

/** Null for "." and "..", which browsers resolve however they are encoded. */
export const jobPath = (name) => (name === "." || name === ".." ? null : `jobs/${encodeURIComponent(name)}`);

export const get = async (path, query, signal) => (await open(path, query, signal)).json().catch(noAnswer);

/** A list in `query` repeats its key. */
export function open(path, query, signal) {
  const pairs = Object.entries(query).flatMap(([key, values]) => [values].flat().map((value) => [key, value]));
  const given = new URLSearchParams(pairs.filter(([, value]) => value)).toString();
  return request(given ? `${path}?${given}` : path, { signal });
}

export async function post(path, body, signal) {
  const options = { method: "POST", body: JSON.stringify(body), signal };
  return (await request(path, options, { "Content-Type": "application/json" })).json().catch(noAnswer);
}

export function noAnswer() {
  throw new Trouble("no_answer", "The sidecar does not answer.");
}

async function request(path, options, headers = {}) {
  if (hasToken()) headers.Authorization = `Bearer ${asHeaderBytes(sessionStorage.getItem(TOKEN_KEY))}`;
  const response = await fetch(`v1/${path}`, { ...options, headers }).catch(noAnswer);
  const difference = (Date.parse(response.headers.get("Date")) - Date.now()) / 1000;
  skew = Math.abs(difference) > TOLERATED_SKEW_S ? difference : 0;
  if (response.ok) return response;
  const { error } = await response.json().catch(noAnswer);
  if (!error?.code) noAnswer(); // a proxy has answered in its place
  throw new Trouble(error.code, error.message);
}

// `fetch` refuses a header with characters beyond Latin-1, which would look like an outage.
const asHeaderBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));
