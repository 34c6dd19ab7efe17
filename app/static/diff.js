// What one revision changed, and what it is really compared with.

import { beside } from "./address.js";
import { calls } from "./calls.js";
import { changesCard, howMany } from "./changes.js";
import { h } from "./dom.js";
import { time, visible } from "./format.js";
import * as requests from "./requests.js";
import { Slot } from "./slot.js";

export function diffView({ target }, life) {
  const slot = new Slot("Changes", life);
  slot.show(requests.diff(target), null, (found) => {
    const { message, author, time: when, previous } = found;
    const about = [time(when), author && visible(author), howMany(found)];
    const sides = { before: previous && { ...target, revision: previous }, after: target };
    const caption =
      about.filter(Boolean).join(" · ") + (previous ? `, against revision ${previous}` : "");
    return [
      message && h("p.lead", {}, message.split("\n").map(visible).join("\n")),
      caveat(found, target),
      changesCard(found, sides, caption, (after) => requests.diff(target, null, after), life),
      calls([requests.diff(target, previous)], target),
    ];
  });
  return { element: [h("h1", {}, `Revision ${target.revision}`), slot.element], update() {} };
}

/** A warning, if the revision that this one was committed on is no longer there to compare with. */
function caveat({ revision, previous, parent }, target) {
  // On a branch, the revision before may be of the other line, and so later than the parent.
  if (!parent || previous >= parent) return null;
  const href = beside(target, { revision: previous, view: "diff" });
  const text = previous
    ? [
        "The revisions between ",
        h("a", { href }, previous),
        ` and ${revision} have expired. These are the changes of them all, not only of this one.`,
      ]
    : "All earlier revisions have expired. These are the variables that this one wrote; what they held before is not known.";
  return h("div.banner.warning", { role: "note" }, h("span", {}, text));
}
