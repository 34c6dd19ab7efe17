// The table of variables that differ between two `sides`: the targets `before` and `after`.

import { beside } from "./address.js";
import { send } from "./api.js";
import { card, h, note, problem, table, tag } from "./dom.js";
import { fill } from "./fill.js";
import { count, plural, product, spec, visible } from "./format.js";
import { figuresText } from "./numbers.js";
import { changedRows, resizedRows } from "./rows.js";
import { changedKeys } from "./tables.js";

const TONES = { added: "good", removed: "bad", changed: "plain", written: "plain" };
const HEADINGS = ["Variable", "Change", "Elements#", "Rows#", "Largest change#"];
const UNFOLDED = 3; // So many variables show their values without being asked.

const isTable = ({ before, after }) => !before && !after;

export const howMany = ({ changed, variables }) =>
  variables.some(isTable) ? `${count(changed)} in all` : plural(changed, "variable");

/** `pageAfter` makes the request for the variables that follow `found.next`. */
export function changesCard(found, sides, caption, pageAfter, life) {
  const title = h("span.faint", {}, caption);
  if (!found.changed) return card("Changes", title, note("Nothing differs."));
  const [body, more] = [h("div", {}), h("div.more", {})];
  const rows = [];

  function add({ variables, next }) {
    for (const change of variables) {
      const isUnfolded = found.changed <= UNFOLDED;
      const details = change.keys
        ? [changedKeys(change, sides)]
        : [changedRows(change, sides, isUnfolded, life), resizedRows(change, sides)];
      rows.push(row(change, sides), ...details.filter(Boolean).map((part) => [part]));
    }
    fill(body, table(HEADINGS, rows));
    const button = h("button", { onclick: () => load(next, button) }, "Show more");
    fill(more, next !== null && button);
  }

  async function load(after, button) {
    if (button.ariaDisabled) return;
    button.ariaDisabled = true;
    try {
      add(await send(pageAfter(after), life));
    } catch (error) {
      button.ariaDisabled = null;
      fill(more, problem(error), button);
    }
  }

  add(found);
  return card("Changes", title, body, more);
}

function row(change, sides) {
  const { name, kind, before, after, elements_changed: elements, rows_changed: rows } = change;
  if (isTable(change)) {
    const link = h("a.name", { href: beside(sides.after, { table: name }) }, visible(name));
    return [[link, h("div.faint", {}, "table")], tag(change.keys ? "changed" : kind), "", "", ""];
  }
  const href = beside(after ? sides.after : sides.before, { variable: name });
  const compared =
    (product(before?.shape ?? []) < product(after?.shape ?? []) ? before : after)?.shape ?? [];
  const specs = new Set([before, after].filter(Boolean).map(spec));
  const share = (part, whole) =>
    part === null ? "–" : [count(part), h("div.faint", {}, `of ${count(whole)}`)];
  return [
    [h("a.name", { href }, visible(name)), h("div.faint", {}, [...specs].join(" → "))],
    [
      tag(kind, TONES[kind] ?? "accent"),
      change.new_non_finite > 0 && tag(`${count(change.new_non_finite)} newly non-finite`, "odd"),
    ],
    share(elements, product(compared)),
    share(rows, compared[0] ?? 1),
    figuresText([change.max_error], after?.dtype),
  ];
}
