// The list of models, and the view of one: its versions, labels and signatures.

import { link } from "./address.js";
import { calls } from "./calls.js";
import { servedVersion } from "./context.js";
import { card, figures, h, note, table, tag } from "./dom.js";
import { bytes, count, product, size, spec, visible } from "./format.js";
import * as requests from "./requests.js";

const TONES = { AVAILABLE: "good", LOADING: "accent", END: "plain" };

const stateTag = ({ state, error }) =>
  error ? tag("failed", "bad") : tag(state.toLowerCase(), TONES[state]);

const labelLinks = (model, keep = () => true) =>
  Object.entries(model.labels)
    .filter(([, label]) => keep(label))
    .map(([name, label]) =>
      h(
        "a.tag.accent",
        { href: link({ model: model.name, ...label }) },
        label.revision ? `${name} · revision ${label.revision}` : name,
      ),
    );

export function modelsView(models) {
  const rows = models.map((model) => {
    const version = servedVersion(model) ?? model.versions.at(-1);
    const name = h("a.name", { href: link({ model: model.name }) }, model.name);
    return [name, version.version, version.revision ?? "–", stateTag(version), labelLinks(model)];
  });
  const content = rows.length
    ? table(["Model", "Version", "Revision", "State", "Labels"], rows)
    : note("None yet. Serve one with ", h("code", {}, "varhouse serve NAME=PATH"), ".");
  const element = [h("h1", {}, "Models"), card("On this server", null, content)];
  return { element: [element, calls([requests.models()])] };
}

/** With no `listing`, the model has no version to show yet. */
export function modelView({ model, target, listing }) {
  const title = h("h1", {}, model.name, listing && h("small", {}, `version ${target.version}`));
  if (!listing) return { element: [title, versions(model), calls([requests.models()])] };
  const fetches = [requests.models(), requests.variables(target), requests.revisions(target)];
  const parts = [totals(listing), versions(model), signatures(listing), calls(fetches, target)];
  return { element: [title, parts] };
}

function totals({ variables, revision, format }) {
  const sum = (measure) => variables.reduce((total, variable) => total + measure(variable), 0);
  const items = [
    ["Variables", count(variables.length)],
    ["Elements", count(sum(({ shape }) => product(shape)))],
    ["Size", bytes(sum(size))],
    ["Revision", revision],
    ["Format", format || "–"],
  ];
  return card("Summary", null, figures(items));
}

function versions(model) {
  const rows = model.versions.toReversed().map((entry) => {
    const { version, revision, error } = entry;
    const href = revision ? link({ model: model.name, version }) : null;
    return [
      h("a", { href }, `version ${version}`),
      revision ?? "–",
      [stateTag(entry), error && h("p.problem", {}, error)],
      labelLinks(model, (label) => label.version === version),
    ];
  });
  return card("Versions", null, table(["Version", "Revision", "State", "Labels"], rows));
}

function signatures(listing) {
  const tensors = (specs) =>
    Object.entries(specs).map(([alias, tensor]) =>
      h("div.name", {}, visible(alias), " ", h("span.faint", {}, spec(tensor))),
    );
  const rows = Object.entries(listing.signatures).map(([name, { method, inputs, outputs }]) => [
    [h("div.name", {}, visible(name)), h("div.faint", {}, visible(method))],
    tensors(inputs),
    tensors(outputs),
  ]);
  const content = rows.length
    ? table(["Signature", "Inputs", "Outputs"], rows)
    : note("This version has none, so it cannot predict.");
  return card("Signatures", null, content);
}
