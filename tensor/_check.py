"""Find everything that is wrong with a Source, in one pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ._diff import match
from ._errors import DataLossError
from ._statistics import as_numbers
from .source import Progress, Source
from .spec import TensorSpec
from .variables import VariableInfo


@dataclass(frozen=True)
class Problem:
    name: str
    kind: Literal["damaged", "non_finite", "missing", "unexpected", "mismatch"]
    message: str


def check(
    source: Source, against: Source | None = None, *, progress: Progress | None = None
) -> list[Problem]:
    """Read every value and attachment, and report damage and non-finite numbers.

    With `against`, also report each way in which these variables could not replace that model's.
    """
    problems = [] if against is None else list(_misfits(source, against))
    for info in source.variables.values():
        try:
            if count := _count_non_finite(source, info):
                message = f"{count:,} of {info.size:,} values are NaN or infinite"
                problems.append(Problem(info.name, "non_finite", message))
        except DataLossError as error:
            problems.append(Problem(info.name, "damaged", str(error)))
        if progress:
            progress(info.nbytes)
    for path, attachment in source.attachments.items():
        try:
            for _ in attachment.chunks():
                pass
        except DataLossError as error:
            problems.append(Problem(path, "damaged", str(error)))
    return problems


def _count_non_finite(source: Source, info: VariableInfo) -> int:
    count = 0
    for key in info.keys or (info.name,):  # Each key has a copy that can be damaged.
        count = 0
        for piece in source.pieces(key):
            if info.dtype.kind in ("float", "complex"):
                count += piece.size - int(np.count_nonzero(np.isfinite(as_numbers(piece))))
    return count


def _misfits(source: Source, against: Source) -> Iterator[Problem]:
    pairs, alone = match(against, source)
    for name in alone.removed:
        yield Problem(name, "missing", f"expected {against.variables[name].spec}, found nothing")
    for name in alone.added:
        yield Problem(name, "unexpected", "the other model has no such variable")
    for wanted, found in pairs:
        spec = TensorSpec(wanted.dtype, wanted.declared_shape)
        for message in spec.mismatches(found.dtype, found.shape):
            yield Problem(found.name, "mismatch", message)
