// Keeps one part of the page up to date, with at most one request under way.

import { Trouble } from "./api.js";

// A costly question is asked so seldom that it takes about a tenth of the sidecar's time.
const REST_PER_COST = 10;
const LONGEST_REST_MS = 60_000; // since an answer may also have been slow for an outage

export class Feed {
  hasFailed = false;
  #options;
  #underWay = null;
  #isStale = false;
  #isDrawn = false;
  #endedAt = 0;
  #tookMs = 0;

  /**
   * `fetch(signal)` gives what `draw` takes. Refreshes are at least `restMs` apart, and at most `maxAgeMs()`. If it
   * `isCostly`, a slow answer lengthens the rest.
   */
  constructor(options) {
    this.#options = { restMs: 0, maxAgeMs: () => Infinity, ...options };
  }

  /** For a new question. An answer to the one before is no longer wanted. */
  load() {
    this.#isDrawn = false;
    return this.#run();
  }

  /** After each poll of the status. */
  tick(hasChanged) {
    const age = performance.now() - this.#endedAt;
    this.#isStale ||= hasChanged || age > this.#options.maxAgeMs();
    const cost = this.#options.isCostly ? Math.min(REST_PER_COST * this.#tookMs, LONGEST_REST_MS) : 0;
    if (this.#isStale && !this.#underWay && age >= Math.max(this.#options.restMs, cost)) this.#run();
  }

  stop() {
    this.#underWay?.abort();
    this.#underWay = null;
  }

  async #run() {
    this.stop();
    const { signal } = (this.#underWay = new AbortController());
    const begunAt = performance.now();
    this.#isStale = this.hasFailed = false;
    try {
      const answer = await this.#options.fetch(signal);
      if (signal.aborted) return;
      this.#options.draw(answer);
      this.#isDrawn = true;
      this.#tookMs = performance.now() - begunAt;
    } catch (error) {
      if (signal.aborted) return;
      if (!(error instanceof Trouble)) throw error;
      const willPass = ["no_answer", "unauthorized", "state_unusable"].includes(error.code);
      this.hasFailed = true;
      this.#isStale ||= willPass;
      // Through an outage, what was last known is of more use than an error.
      if (!(willPass && this.#isDrawn)) this.#options.drawError(error);
    } finally {
      if (!signal.aborted) {
        this.#underWay = null;
        this.#endedAt = performance.now();
      }
    }
  }
}
