// The banner over a past revision.

import { link } from "./address.js";
import { h } from "./dom.js";
import { fill } from "./fill.js";
import { revert } from "./writes.js";

export const hasExpired = ({ address, gone, newest }) =>
  gone?.code === "OUT_OF_RANGE" && address.revision < newest && /expired/.test(gone.message);

/** Its parts last from one update to the next, so that a dialog can give the focus back. */
export class Banner {
  #parent;
  #context = null;
  #text = h("span", {});
  #newest = h("a", {}, "Show the newest");
  #revert = h("button", { onclick: () => revert(this.#context) });
  #element = h("div.banner", {}, this.#text, this.#newest, this.#revert);

  constructor(parent) {
    this.#parent = parent;
  }

  show(context) {
    const { address, target, newest, gone } = (this.#context = context);
    const isPast = !gone && target.revision && target.revision !== newest;
    if (!isPast && !hasExpired(context)) return this.hide();
    this.#text.textContent = isPast
      ? `This is revision ${target.revision}. The newest is ${newest}.`
      : `Revision ${address.revision} has expired: it can no longer be read or reverted to.`;
    this.#element.classList.toggle("warning", !isPast);
    const version = address.branch ? null : target.version;
    this.#newest.href = link({ ...address, version, revision: null, view: null });
    this.#revert.hidden = !isPast;
    const action = `Revert to ${target.revision}…`;
    if (this.#revert.textContent !== action) this.#revert.textContent = action;
    fill(this.#parent, this.#element);
  }

  hide() {
    fill(this.#parent);
  }
}
