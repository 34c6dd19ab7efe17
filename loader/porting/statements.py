"""The lines of an `nn.Module`'s `__init__` that make the modules of a ported model."""

from collections.abc import Iterator, Mapping
from keyword import iskeyword


def statements(modules: Mapping[str, str]) -> Iterator[str]:
    """`modules` has constructors by dotted names. A level that has none gets an empty module."""
    made: set[str] = set()
    for name in modules:
        holder, steps = "self", name.split(".")
        for depth, step in enumerate(steps, 1):
            path = ".".join(steps[:depth])
            is_attribute = step.isascii() and step.isidentifier() and not iskeyword(step)
            if path not in made:
                made.add(path)
                module = f"nn.{modules.get(path, 'Module()')}"
                if is_attribute:
                    yield f"{holder}.{step} = {module}"
                else:
                    yield f"{holder}.add_module({step!r}, {module})"
            holder += f".{step}" if is_attribute else f".get_submodule({step!r})"
