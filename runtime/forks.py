"""Let objects that own threads, locks or connections carry on in a forked child.

A child has only the thread that forked. Any lock may have been held at that moment, and every
connection is still the parent's. So such an object starts afresh there.
"""

import itertools
import os
import sys
import weakref
from collections.abc import Callable
from importlib import import_module
from typing import Literal

_Moment = Literal["before", "parent", "child"]
_Hook = Callable[[], object]

_hooks: dict[_Moment, dict[int, weakref.WeakMethod[_Hook]]] = {
    "before": {},
    "parent": {},
    "child": {},
}
_numbers = itertools.count()
_IMPORTED_AT_FIRST_USE = ("h5py", "ml_dtypes", "blake3", "fastcrc")


def on_fork(*, child: _Hook, before: _Hook | None = None, parent: _Hook | None = None) -> None:
    """Like `os.register_at_fork`, for bound methods, and only while their object lives.

    A `child` hook must not block or start a thread: the child may be about to run a program.
    """
    _add("child", child)
    if before:
        _add("before", before)
    if parent:
        _add("parent", parent)


def _add(moment: _Moment, method: _Hook) -> None:
    hooks, number = _hooks[moment], next(_numbers)
    hooks[number] = weakref.WeakMethod(method, lambda _: hooks.pop(number, None))


def _run(moment: _Moment) -> None:
    for reference in _hooks[moment].copy().values():
        method = reference()
        if method:
            method()


def _before() -> None:
    _run("before")
    for name in _IMPORTED_AT_FIRST_USE:
        if sys.modules.get(name) is not None:
            import_module(name)  # Waits for another thread's import, of which a child gets half.


os.register_at_fork(
    before=_before,
    after_in_parent=lambda: _run("parent"),
    after_in_child=lambda: _run("child"),
)
