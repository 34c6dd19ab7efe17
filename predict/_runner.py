"""One optimized form of a signature, which takes a fixed set of variables as arguments."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..loader.tensorflow.restore_op import RestoreTarget
from ..tensor import DType, Source
from ..tensor.dtypes import Array
from ._callbacks import Ticket, WouldWaitError
from ._signature import LoadedSignature, Tensors
from ._tensorflow import is_op_error, run_error, tensorflow


class Weights(NamedTuple):
    """A revision, and the names of what it has otherwise than the session."""

    source: Source
    changed: frozenset[str]


class Argument(NamedTuple):
    """What one of the graph's nodes is fed: a variable's value, or a ticket to ask about it."""

    name: str
    target: RestoreTarget | None
    is_ticket: bool


@dataclass(frozen=True, eq=False)
class Runner:
    """Runs a signature on any revision that differs from the session only in what is `passed`.

    `call` takes the `inputs` and then the `arguments`. `outputs` has each one's position among the
    inputs followed by the results. Unless it `may_wait`, a value that is not at hand raises
    WouldWaitError. Threads may share one.
    """

    signature: LoadedSignature
    passed: frozenset[str]
    call: Callable[..., list[Any]]
    inputs: list[str]
    arguments: list[Argument]
    outputs: dict[str, int]
    resident: Mapping[str, Array]
    may_wait: bool

    def run(self, weights: Weights, inputs: Tensors) -> Tensors:
        specs = self.signature.inputs
        given = [to_tensorflow(inputs[alias], specs[alias].dtype) for alias in self.inputs]
        tickets: list[Ticket] = []
        try:
            passed = [self._feed(argument, weights, tickets) for argument in self.arguments]
            found = [*given, *self.call(*given, *passed)]
        except Exception as error:
            if not is_op_error(error):
                raise
            for ticket in tickets:
                if ticket.error:
                    raise ticket.error from None
            self.signature.check_shapes(inputs)  # The likelier cause, if there is one.
            what = f"signature {self.signature.name!r} failed on {', '.join(map(repr, inputs))}"
            raise run_error(error, what) from None
        finally:
            for ticket in tickets:
                ticket.close()
        return {alias: from_tensorflow(found[at]) for alias, at in self.outputs.items()}

    def _feed(self, argument: Argument, weights: Weights, tickets: list[Ticket]) -> Array:
        name, target, is_ticket = argument
        source = weights.source
        if is_ticket:
            tickets.append(Ticket(source, name, target, may_wait=self.may_wait))
            return tickets[-1].feed
        value = source.peek(name) if name in weights.changed else self.resident[name]
        if value is None:
            if not self.may_wait:
                raise WouldWaitError
            value = source.read(name)
        if target and target.slice:
            value = value[target.slice]
        return to_tensorflow(value, source.variables[name].dtype)


def to_tensorflow(value: Array, dtype: DType | None) -> Array:
    if dtype and dtype.kind == "quantized":
        return value.view(tensorflow().as_dtype(dtype.number).as_numpy_dtype)
    return value


def from_tensorflow(value: Any) -> Array:
    array: Array = np.asarray(value, object if isinstance(value, bytes) else None)
    return array.view(DType.of(array.dtype).numpy) if array.dtype.names else array
