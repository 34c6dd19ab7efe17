// Arranges variables in folders by the slashes in their names, and finds them by words.

import { size } from "./format.js";

const { compare } = new Intl.Collator("en", { numeric: true });

/** The top nodes. A node has a `path` and a `label`, and either a `variable` or `children`. */
export function outline(variables) {
  const root = folder("");
  for (const variable of variables) {
    let parent = root;
    for (const part of variable.name.split("/").slice(0, -1)) {
      if (!parent.folders.has(part)) parent.folders.set(part, folder(`${parent.path}${part}/`));
      parent = parent.folders.get(part);
      parent.count += 1;
      parent.bytes += size(variable);
    }
    parent.variables.push(variable);
  }
  return children(root);
}

const folder = (path) => ({ path, folders: new Map(), variables: [], count: 0, bytes: 0 });

const leaf = (variable, prefix = "") => ({
  path: variable.name,
  label: variable.name.slice(prefix.length) || variable.name,
  variable,
});

function children(parent) {
  const nodes = [...parent.folders.values()].map((node) => {
    // A folder with one thing in it shares its row with that thing.
    while (node.folders.size === 1 && !node.variables.length) [node] = node.folders.values();
    if (node.count === 1) return leaf(node.variables[0], parent.path);
    return { ...node, label: node.path.slice(parent.path.length), children: children(node) };
  });
  const leaves = parent.variables.map((variable) => leaf(variable, parent.path));
  return nodes.concat(leaves).sort((a, b) => compare(a.label, b.label));
}

/** The rows to show: `{node, depth, parent}`, with the insides of the folders that are open. */
export function unfold(nodes, isOpen, parent = null, rows = []) {
  for (const node of nodes) {
    const row = { node, parent, depth: parent ? parent.depth + 1 : 0 };
    rows.push(row);
    if (node.children && isOpen(node)) unfold(node.children, isOpen, row, rows);
  }
  return rows;
}

/**
 * Rows of the variables that have that key, or every word in their name, dtype or role. The
 * closest come first.
 */
export function search(nodes, text) {
  const lower = text.toLowerCase();
  const words = lower.split(/\s+/);
  const matches = unfold(nodes, () => true).flatMap(({ node: { variable } }) => {
    if (!variable) return [];
    const { name, keys, dtype, role } = variable;
    const about = `${name} ${dtype} ${role}`.toLowerCase();
    if (!keys.includes(text) && !words.every((word) => about.includes(word))) return [];
    const path = `/${name.toLowerCase()}`;
    const closeness = [
      name === text,
      keys.includes(text),
      path === `/${lower}`,
      path.endsWith(`/${lower}`),
      path.startsWith(`/${lower}`),
      role === "weight",
      true,
    ];
    return [{ node: leaf(variable), parent: null, depth: 0, rank: closeness.indexOf(true) }];
  });
  return matches.sort((a, b) => a.rank - b.rank);
}
