// The banners over a branch and over a past revision.

import { beside, link } from "./address.js";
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

  #branchText = h("span", {});
  #compare = h("a", {}, "Compare and merge");
  #branch = h("div.banner", {}, this.#branchText, this.#compare);

  constructor(parent) {
    this.#parent = parent;
  }

  show(context) {
    const { address, target, newest, gone } = (this.#context = context);
    const isPast = !gone && target.revision !== null && target.revision !== newest;
    const isBranch = target.branch !== null && address.view !== "merge";
    fill(this.#parent, isBranch && this.#branch, (isPast || hasExpired(context)) && this.#element);
    this.#branchText.textContent = `This is the branch ${target.branch} of version ${target.version}.`;
    this.#compare.href = beside(target, { revision: null, view: "merge" });
    this.#text.textContent = isPast
      ? `This is revision ${target.revision}. The newest is ${newest}.`
      : `Revision ${address.revision} has expired: it can no longer be read or reverted to.`;
    this.#element.classList.toggle("warning", !isPast);
    const version = address.branch ? null : target.version;
    this.#newest.href = link({ ...address, version, revision: null, view: null });
    this.#revert.hidden = !isPast;
    const action = `Revert to ${target.revision}…`;
    if (this.#revert.textContent !== action) this.#revert.textContent = action;
  }

  hide() {
    fill(this.#parent);
  }
}
