// The searchable tree of variables. Only the rows in sight exist as elements.

import { beside } from "./address.js";
import { h, onKey } from "./dom.js";
import { fill } from "./fill.js";
import { bytes, count, extent, plural, spec, visible } from "./format.js";
import { outline, search, unfold } from "./outline.js";

// A row is as tall as its name needs, which is known without laying it out: its font is monospaced.
const [ROW, LINE, CHARACTER] = [44, 17, 7.9];
const BESIDE_NAME = 92; // The size, and the margins.
const MOST_LINES = 8;
const SPARE_ROWS = 6;
const OPEN_UP_TO = 40; // A model with no more variables starts unfolded.

const indent = ({ depth }) => 24 + 12 * Math.min(depth, 8);

/** Names differ at their ends more often than in the middle. */
const fitted = (text, most) =>
  text.length <= most ? text : `${text.slice(0, most / 2 - 1)}…${text.slice(-most / 2)}`;

export class Tree {
  #context = null;
  #nodes = [];
  #rows = [];
  #cursor = 0;
  #opened = new Map();
  #elements = new Map();
  #count = h("span.faint", {});
  #field = h("input", {
    type: "search",
    placeholder: "Search names, dtypes, roles",
    "aria-label": "Search variables",
    "aria-keyshortcuts": "/",
    spellcheck: "false",
    oninput: () => this.#arrange(0),
    onkeydown: (event) => this.#onFieldKey(event),
  });
  #sheet = h("div.sheet", { role: "none" });
  #list = h(
    "div.tree",
    {
      role: "tree",
      tabindex: 0,
      "aria-label": "Variables",
      onscroll: () => this.#paint(),
      onkeydown: (event) => this.#onKey(event),
    },
    this.#sheet,
  );

  constructor(parent) {
    const title = h("div.bar", {}, h("h2", {}, "Variables"), this.#count);
    parent.append(title, h("div.search", {}, this.#field, h("kbd", {}, "/")), this.#list);
    new ResizeObserver(() => this.#context && this.#arrange()).observe(this.#list);
    onKey("/", () => {
      this.#field.focus();
      this.#field.select();
    });
  }

  show(context) {
    const [before, { address, listing }] = [this.#context, context];
    const isOtherModel = before?.address.model !== address.model;
    const hasMoved = isOtherModel || before.address.variable !== address.variable;
    this.#context = context;
    if (isOtherModel) {
      this.#opened.clear();
      this.#field.value = "";
    }
    if (before?.listing !== listing) this.#nodes = outline(listing.variables);
    if (hasMoved && address.variable) {
      for (const { index } of address.variable.matchAll("/")) {
        this.#opened.set(address.variable.slice(0, index + 1), true);
      }
    }
    this.#arrange(isOtherModel ? 0 : null);
    const selected = this.#rows.findIndex(({ node }) => node.variable?.name === address.variable);
    if (hasMoved && selected >= 0) this.#moveTo(selected);
  }

  #isOpen = (node) =>
    this.#opened.get(node.path) ?? this.#context.listing.variables.length <= OPEN_UP_TO;

  /** Lays the rows out anew. With no `cursor`, that and the scroll position stay. */
  #arrange(cursor = null) {
    const [text, total] = [this.#field.value.trim(), this.#context.listing.variables.length];
    this.#rows = text ? search(this.#nodes, text) : unfold(this.#nodes, this.#isOpen);
    this.#count.textContent = (text ? `${count(this.#rows.length)} of ` : "") + count(total);
    this.#sheet.style.height = `${this.#measure()}px`;
    this.#cursor = Math.max(Math.min(this.#cursor, this.#rows.length - 1), 0);
    this.#elements.clear();
    if (cursor === null) this.#paint();
    else this.#moveTo(cursor);
  }

  /** Gives each row its `top`, its `height` and the `columns` of its name. Returns their height. */
  #measure() {
    const width = this.#list.clientWidth - BESIDE_NAME;
    let top = 0;
    for (const row of this.#rows) {
      row.columns = Math.max(Math.floor((width - indent(row)) / CHARACTER), 8);
      const lines = Math.min(Math.ceil(visible(row.node.label).length / row.columns), MOST_LINES);
      [row.top, row.height] = [top, ROW + LINE * Math.max(lines - 1, 0)];
      top += row.height;
    }
    return top;
  }

  #moveTo(index) {
    this.#cursor = Math.max(Math.min(index, this.#rows.length - 1), 0);
    const list = this.#list;
    const { top = 0, height = 0 } = this.#rows[this.#cursor] ?? {};
    list.scrollTop = Math.min(Math.max(list.scrollTop, top + height - list.clientHeight), top);
    this.#paint();
  }

  #paint() {
    const { scrollTop, clientHeight } = this.#list;
    const rowAt = (y) => this.#rows.findLastIndex(({ top }) => top <= y);
    const first = Math.max(rowAt(scrollTop) - SPARE_ROWS, 0);
    const rows = this.#rows.slice(first, rowAt(scrollTop + clientHeight) + SPARE_ROWS);
    const element = (row, index) => this.#elements.get(index) ?? this.#element(row, index);
    this.#elements = new Map(rows.map((row, i) => [first + i, element(row, first + i)]));
    for (const [i, shown] of this.#elements) shown.classList.toggle("cursor", i === this.#cursor);
    fill(this.#sheet, [...this.#elements.values()]);
    this.#list.setAttribute("aria-activedescendant", `row-${this.#cursor}`);
  }

  #element(row, index) {
    const { node, depth, top, height, columns } = row;
    const { variable } = node;
    const attributes = {
      id: `row-${index}`,
      role: "treeitem",
      title: visible(node.path),
      "aria-level": depth + 1,
      "aria-expanded": variable ? null : String(this.#isOpen(node)),
      "aria-selected": String(variable?.name === this.#context.address.variable),
      style: {
        top: `${top}px`,
        height: `${height}px`,
        "--indent": `${indent(row)}px`,
        "--columns": columns,
      },
      onclick: () => this.#activate(index),
    };
    return h(
      "div.row",
      attributes,
      h("span.name", {}, fitted(visible(node.label), columns * MOST_LINES)),
      h("span.faint", {}, variable ? extent(variable) : bytes(node.bytes)),
      h("span.faint", {}, variable ? spec(variable) : plural(node.count, "variable")),
      h("span.faint", {}, variable?.role),
    );
  }

  #activate(index) {
    const { node } = this.#rows[index];
    if (node.variable) location.hash = beside(this.#context.address, { variable: node.path });
    else this.#opened.set(node.path, !this.#isOpen(node));
    this.#arrange(index);
  }

  #onFieldKey(event) {
    if (!this.#rows.length || !["Enter", "ArrowDown"].includes(event.key)) return;
    event.preventDefault();
    this.#list.focus();
    if (event.key === "Enter") this.#activate(this.#cursor);
  }

  #onKey(event) {
    const [at, row] = [this.#cursor, this.#rows[this.#cursor]];
    if (!row || event.altKey || event.ctrlKey || event.metaKey) return;
    const page = Math.floor(this.#list.clientHeight / ROW);
    const isOpen = row.node.children && this.#isOpen(row.node);
    const parent = row.parent ? this.#rows.indexOf(row.parent) : at;
    const action = {
      ArrowDown: () => this.#moveTo(at + 1),
      ArrowUp: () => this.#moveTo(at - 1),
      PageDown: () => this.#moveTo(at + page),
      PageUp: () => this.#moveTo(at - page),
      Home: () => this.#moveTo(0),
      End: () => this.#moveTo(Infinity),
      ArrowRight: () => (isOpen ? this.#moveTo(at + 1) : this.#activate(at)),
      ArrowLeft: () => (isOpen ? this.#activate(at) : this.#moveTo(parent)),
      Enter: () => this.#activate(at),
      " ": () => this.#activate(at),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }
}
