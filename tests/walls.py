"""An import-linter contract: a name with a leading underscore is private to its folder.

The folders inside that one may use it too. pyright holds the same for attributes, so the contract
also refuses any comment that switches that check off.
"""

import ast
from importlib.util import resolve_name
from pathlib import Path

from importlinter import Contract, ContractCheck, output


class PrivateNames(Contract):
    def check(self, graph, verbose):
        folders = [name.removeprefix("varhouse.") for name in self.session_options["root_packages"]]
        found = breaches(Path(), folders)
        return ContractCheck(kept=not found, metadata={"breaches": found})

    def render_broken_contract(self, check):
        for breach in check.metadata["breaches"]:
            output.print_error(breach, bold=False)


def breaches(root, folders):
    """A line for each breach in the packages at `root / folder`."""
    found = []
    for file in sorted(path for folder in folders for path in (root / folder).rglob("*.py")):
        relative, text = file.relative_to(root), file.read_text()
        for line, name in _imports(text, ".".join(["varhouse", *relative.parent.parts])):
            owner = _owner(root, name)
            if owner is not None and not relative.is_relative_to(owner):
                found.append(f"{relative}:{line}: {name} is private to {owner}/")
        for line, content in enumerate(text.splitlines(), 1):
            if "reportPrivateUsage" in content or content.endswith(": ignore"):
                found.append(f"{relative}:{line}: this hides the use of private names")
    return found


def _imports(text, package):
    """The line and the full name of everything that a module imports."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)


def _owner(root, name):
    """The innermost folder that `name` is private to, if any."""
    top, *parts = name.split(".")
    private = [index for index, part in enumerate(parts) if part.startswith("_")]
    if top != "varhouse" or not private:
        return None
    holder = Path(*parts[: private[-1]])
    return holder if (root / holder).is_dir() else holder.parent
