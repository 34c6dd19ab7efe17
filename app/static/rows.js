// The rows of one variable that differ between two sides, as links, with old and new values.

import { beside } from "./address.js";
import { send } from "./api.js";
import { h, note, problem } from "./dom.js";
import { fill } from "./fill.js";
import { count, indexOf, indexText, plural, product } from "./format.js";
import { elements, isNonFinite, speller } from "./numbers.js";
import * as requests from "./requests.js";

const ROWS_AT_ONCE = 10;
const SHOWN_ELEMENTS = 3;
const COMPARED_ELEMENTS = 1 << 14; // No more of a row is downloaded.

/** Null if there are no rows to name. With `isUnfolded`, the first values load at once. */
export function changedRows(change, sides, isUnfolded, life) {
  const { name, after, first_rows: rows, rows_changed: total } = change;
  const at = (side, index) => beside(side, { variable: name, at: index.join(",") || null });
  if (!rows?.length) return null;

  const element = h("div.rows", {});
  const lines = [];
  const isScalar = !after.shape.length;
  const rowLink = (row, text) => h("a", { href: at(sides.after, [row]) }, text);
  const button = h("button", { onclick: loadMore }, "Show values");

  function draw(failure) {
    const rest = rows.slice(lines.length);
    const named = rest.slice(0, ROWS_AT_ONCE);
    const unnamed = total - lines.length - named.length;
    const footer = [
      !isScalar && named.length > 0 && (named.length > 1 ? "Rows" : "Row"),
      !isScalar && named.map((row) => rowLink(row, row)),
      unnamed > 0 && h("span", {}, `and ${plural(unnamed, "more row")}`),
      rest.length > 0 && button,
    ];
    fill(
      element,
      lines,
      failure && problem(failure),
      (rest.length > 0 || unnamed > 0) && h("div.line.faint", {}, footer),
    );
  }

  async function loadMore() {
    if (button.ariaDisabled) return;
    button.ariaDisabled = true;
    const batch = rows.slice(lines.length, lines.length + ROWS_AT_ONCE);
    const slices = batch.map((row) =>
      isScalar ? null : `${row}${leadingPart(after.shape.slice(1))}`,
    );
    const read = (side) => send(requests.slices(side, name, slices), life);
    let failure = null;
    try {
      const [old, now] = await Promise.all([read(sides.before), read(sides.after)]);
      lines.push(...batch.map((row, i) => line(row, old.variables[i], now.variables[i])));
    } catch (error) {
      failure = error;
    }
    button.ariaDisabled = null;
    draw(failure);
  }

  function line(row, old, now) {
    const [was, is] = [elements(old), elements(now)];
    const [oldText, newText] = [old, now].map(({ dtype }) => speller([], dtype, true));
    const differing = [...is.keys()].filter((i) => oldText(was[i]) !== newText(is[i]));
    const isOdd = (i) => isNonFinite(is[i], now.dtype);
    const shown = differing.toSorted((a, b) => isOdd(b) - isOdd(a)).slice(0, SHOWN_ELEMENTS);
    const pairs = shown.map((i) => {
      const within = indexOf(i, after.shape.slice(1));
      const index = isScalar ? [] : [row, ...within];
      const value = (side, items, { dtype }) => {
        const text = speller(
          [was[i], is[i]].filter(() => old.dtype === now.dtype),
          dtype,
        )(items[i]);
        return h(isNonFinite(items[i], dtype) ? "a.odd" : "a", { href: at(side, index) }, text);
      };
      const place = within.length > 0 && h("span.faint", {}, `${indexText(within)} `);
      return h(
        "code",
        {},
        place,
        value(sides.before, was, old),
        " → ",
        value(sides.after, is, now),
      );
    });
    const isPartial = is.length < product(after.shape.slice(1));
    const remarks = [
      differing.length > shown.length && `and ${count(differing.length - shown.length)} more`,
      !differing.length && "no difference shows",
      isPartial && `in its first ${count(is.length)} elements`,
    ];
    const remark = h("span.faint", {}, remarks.filter(Boolean).join(" "));
    return h("div.line", {}, !isScalar && rowLink(row, `Row ${row}`), pairs, remark);
  }

  draw();
  if (isUnfolded) loadMore();
  return element;
}

/** A line about the rows that only one side has, or null. */
export function resizedRows({ name, before, after }, sides) {
  const [was, is] = [before?.shape ?? [], after?.shape ?? []];
  if (!was.length || !is.length || was[0] === is[0]) return null;
  if (`${was.slice(1)}` !== `${is.slice(1)}`) return null;
  const [first, last] = [Math.min(was[0], is[0]), Math.max(was[0], is[0]) - 1];
  const [side, state] = is[0] > was[0] ? [sides.after, "new"] : [sides.before, "gone"];
  const [text, verb] = first === last ? [`Row ${first}`, "is"] : [`Rows ${first}–${last}`, "are"];
  const href = beside(side, { variable: name, at: first });
  return note(h("a", { href }, text), ` ${verb} ${state}.`);
}

/** The rest of a slice that takes a row's first elements, in order, and not too many. */
function leadingPart(shape) {
  if (product(shape) <= COMPARED_ELEMENTS) return "";
  const fitting = Math.floor(COMPARED_ELEMENTS / product(shape.slice(1)));
  return fitting ? `,0:${fitting}` : `,0${leadingPart(shape.slice(1))}`;
}
