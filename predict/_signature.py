"""A signature that is ready to run, and the check of a request's inputs against it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..loader.tensorflow.restore_op import RestoreTarget
from ..tensor import DType, InvalidArgumentError, MismatchError, TensorSpec
from ..tensor.dtypes import Array
from ..tensor.values import to_array

Tensors = dict[str, Array]

DEFAULT_SIGNATURE = "serving_default"

_MAX_UNKNOWN_NAMED = 20


@dataclass(frozen=True, eq=False)
class LoadedSignature:
    """A signature of one engine, with its specs and its tensors' names by alias.

    `writes` maps each variable that it changes to the nodes that it changes it through.
    `refusal` says why it cannot run, if it cannot.
    """

    name: str
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    feeds: Mapping[str, str]
    fetches: Mapping[str, str]
    writes: Mapping[str, list[RestoreTarget]]
    may_linger: bool
    refusal: str | None

    @cached_property
    def has_batch_axis(self) -> bool:
        """Whether every tensor leaves the size of its first axis open."""
        shapes = [spec.shape for spec in (*self.inputs.values(), *self.outputs.values())]
        return bool(self.inputs) and all(s is None or s[:1] == (None,) for s in shapes)

    def accept(self, values: Mapping[str, Any], *, strict: bool = False) -> Tensors:
        """Arrays from arrays or JSON values, or one error that names every input at fault.

        Unless `strict`, trailing axes of size 1 may be left out, as TensorFlow Serving's clients
        are used to: its own tutorial sends `[1.0, 2.0, 5.0]` for a shape of `[?, 1]`.
        """
        inputs: Tensors = {}
        problems: list[tuple[str, str]] = []
        for alias, spec in self.inputs.items():
            if alias not in values:
                problems.append((alias, f"this input is missing; send it as {spec}"))
                continue
            try:
                value = inputs[alias] = to_array(values[alias], spec.dtype)
            except InvalidArgumentError as error:
                problems.append((alias, str(error)))
                continue
            if spec.shape and value.ndim and not strict and set(spec.shape[value.ndim :]) == {1}:
                spec = TensorSpec(spec.dtype, spec.shape[: value.ndim])
            problems += ((alias, p) for p in spec.mismatches(DType.of(value.dtype), value.shape))
        unknown = sorted(values.keys() - self.inputs.keys())
        if unknown:
            takes = ", ".join(map(repr, self.inputs)) or "none"
            text = f"signature {self.name!r} has no such input; it takes {takes}"
            problems += ((alias[:200], text) for alias in unknown[:_MAX_UNKNOWN_NAMED])
        if problems:
            raise MismatchError.of(problems)
        return inputs
