"""Answer a running graph's gathers and lookups from a revision, where its values lie.

A run is given a ticket, a number, for each variable and table that is answered so. The graph calls
back with it, on any of TensorFlow's threads.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Literal

import numpy as np

from ..loader.tensorflow.restore_op import RestoreTarget
from ..tensor import InvalidArgumentError, Source
from ..tensor.dtypes import Array
from ..tensor.selection import Selection
from ._nodes import INT64, Node, become
from ._tensorflow import tensorflow

Question = Literal["rows", "find", "size"]


class WouldWaitError(Exception):
    """A value is not at hand, and the run may not wait for it."""


class Ticket:
    """What one run may ask about one variable or table of `source`. The run closes it.

    `target` is the part of the variable that the graph's node holds. TensorFlow reports a
    callback's error as text, so it is kept as `error` too.
    """

    def __init__(
        self, source: Source, name: str, target: RestoreTarget | None, *, may_wait: bool
    ) -> None:
        self._source = source
        self._name = name
        self._part = target.slice if target else None
        self._may_wait = may_wait
        self._number = next(_numbers)
        self.feed = np.array(self._number, np.int64)
        self.error: Exception | None = None
        _open[self._number] = self

    def close(self) -> None:
        del _open[self._number]

    def rows(self, ids: Array) -> Array:
        start, stop = 0, self._source.variables[self._name].shape[0]
        if self._part:
            start, stop, _ = self._part[0].indices(stop)
        flat = ids.reshape(-1).astype(np.int64, copy=False)
        # Seen as unsigned, a negative id is too large.
        if flat.size and flat.view(np.uint64).max() >= stop - start:
            outside = flat[(flat < 0) | (flat >= stop - start)][0]
            raise InvalidArgumentError(
                f"the id {outside} is not in [0, {stop - start}), the rows of {self._name!r}"
            )
        if start:
            flat = flat + start
        rows = self._source.peek(self._name, Selection.of(None, flat))
        if rows is None:
            if not self._may_wait:
                raise WouldWaitError
            rows = self._source.read(self._name, indices=flat)
        if self._part:
            rows = rows[(slice(None), *self._part[1:])]
        return rows.reshape(*ids.shape, *rows.shape[1:])


_numbers = itertools.count()
_open: dict[int, Ticket] = {}


def become_callback(
    node: Node, question: Question, inputs: Sequence[str], takes: list[int], gives: list[int]
) -> None:
    """`inputs` are a ticket and arguments of the types `takes`."""
    become(node, "PyFuncStateless", inputs)
    node.attr["token"].s = _registered(question)[0].encode()
    node.attr["Tin"].list.type[:] = [INT64, *takes]
    node.attr["Tout"].list.type[:] = gives


@cache
def _registered(question: Question) -> tuple[str, Callable[..., Any]]:
    """TensorFlow's name for a callback, and the callback, which it holds only weakly."""
    callback = partial(_answer, question)
    return tensorflow("python.ops.script_ops")._py_funcs.insert(callback), callback


def _answer(question: Question, number: Array, *arguments: Array) -> Array:
    ticket = _open[int(number)]
    try:
        return getattr(ticket, question)(*map(np.asarray, arguments))
    except Exception as error:
        ticket.error = error
        raise
