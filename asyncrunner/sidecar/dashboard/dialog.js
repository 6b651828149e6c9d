// A dialog that asks before it acts, and says what came of it.

import { Trouble } from "./api.js";
import { byId, patch } from "./dom.js";

export class Dialog {
  #dialog;
  #words;
  #act = null;
  #isActing = false;

  /** `words` has the titles of its buttons: `act`, `acting` and `dismiss`. */
  constructor(id, words) {
    this.#dialog = byId(id);
    this.#words = words;
    this.#part(".dismiss").addEventListener("click", () => this.#dialog.close());
    this.#part("form").addEventListener("submit", (event) => {
      event.preventDefault();
      if (!this.#isActing) this.#run();
    });
  }

  /** `act` gets the fields that are filled in. It returns words to tell the user if it did less than was asked. */
  ask(subject, act) {
    if (!this.#isActing) {
      this.#act = act;
      this.#part("form").reset();
      patch(this.#part(".subject"), subject);
      this.#draw("asking");
    }
    this.#dialog.showModal();
  }

  async #run() {
    const filledIn = [...new FormData(this.#part("form"))].filter(([, value]) => value.trim());
    this.#isActing = true;
    this.#draw("acting");
    try {
      const shortfall = await this.#act(Object.fromEntries(filledIn));
      if (shortfall) this.#tell("told", shortfall);
      else this.#dialog.close();
    } catch (error) {
      if (!(error instanceof Trouble)) throw error;
      const isUnknown = ["no_answer", "state_unusable"].includes(error.code);
      this.#tell("refused", `${error.message}${isUnknown ? " It is not known whether this was done." : ""}`);
    } finally {
      this.#isActing = false;
    }
  }

  /** Even if it was closed meanwhile, or the user would believe that all went well. */
  #tell(stage, words) {
    this.#draw(stage, words);
    if (!this.#dialog.open) this.#dialog.showModal();
  }

  #draw(stage, problem) {
    const button = this.#part(".act");
    patch(button, stage === "acting" ? this.#words.acting : this.#words.act);
    button.ariaDisabled = stage === "acting"; // `disabled` would drop the focus
    button.hidden = stage === "told";
    // Once a request has left, nothing here can take it back.
    patch(this.#part(".dismiss"), stage === "asking" ? this.#words.dismiss : "Close");
    patch(this.#part("[role=status]"), stage === "acting" && "Waiting for the sidecar. Closing this does not stop it.");
    patch(this.#part(".error"), problem);
  }

  #part(selector) {
    return this.#dialog.querySelector(selector);
  }
}
