// The word in the header that says whether the page is current.

import { isAskingForToken } from "./token.js";

const PATIENCE = 3000;

/** It says "Live" only while the server keeps answering in time. */
export class Status {
  #element;
  #watchdog = null;

  constructor(element) {
    this.#element = element;
  }

  /** A round of questions has begun. One that starts over does not extend the wait. */
  expect() {
    this.#watchdog ??= setTimeout(() => {
      if (isAskingForToken()) this.show("Paused", "It needs a token.");
      else this.show("Not answering", "What is shown may be out of date.");
    }, PATIENCE);
  }

  failed(error) {
    if (error.wantsToken) this.show("Paused", error.message);
    else if (error.mayPass) this.show(error.status ? "Retrying" : "Reconnecting", error.message);
    else this.show("Unavailable", error.message);
  }

  show(state, reason = "") {
    clearTimeout(this.#watchdog);
    this.#watchdog = null;
    this.#element.title = reason;
    if (this.#element.textContent === state) return;
    this.#element.textContent = this.#element.dataset.state = state;
  }
}
