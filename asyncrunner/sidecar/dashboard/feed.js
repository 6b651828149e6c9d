// Keeps one part of the page up to date, with at most one request under way.

import { Trouble } from "./api.js";

export class Feed {
  #options;
  #underWay = null;
  #isStale = false;
  #isDrawn = false;
  #endedAt = 0;

  /** `fetch(signal)` gives what `draw` takes. Refreshes are at least `restMs` apart, and at most `maxAgeMs()`. */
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
    if (this.#isStale && !this.#underWay && age >= this.#options.restMs) this.#run();
  }

  stop() {
    this.#underWay?.abort();
    this.#underWay = null;
  }

  async #run() {
    this.stop();
    const { signal } = (this.#underWay = new AbortController());
    this.#isStale = false;
    try {
      const answer = await this.#options.fetch(signal);
      if (signal.aborted) return;
      this.#options.draw(answer);
      this.#isDrawn = true;
    } catch (error) {
      if (signal.aborted) return;
      if (!(error instanceof Trouble)) throw error;
      const willPass = ["no_answer", "unauthorized", "state_unusable"].includes(error.code);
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
