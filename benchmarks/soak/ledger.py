"""What the clients wrote and what they were told, and a NumPy model that says if that is right."""

import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

MAIN, BRANCH = "main", "tenant"
_ARITHMETIC = {"assign": lambda _, new: new, "add": np.add, "mul": np.multiply}


class Write(NamedTuple):
    """`kind` is commit, merge or revert. `content` is operations, or the revision to restore."""

    revision: int
    line: str
    kind: str
    content: Any


class Answer(NamedTuple):
    """`found` is the scores for `rows`, or a fingerprint of those rows of each variable."""

    reader: str
    line: str
    revision: int
    rows: Any
    found: Any


class Request(NamedTuple):
    """Times are `time.monotonic`, which forked children share. `error` is a class and a message."""

    step: str
    door: str
    began: float
    ended: float
    deadline: float
    error: tuple[str, str] | None


@dataclass
class Ledger:
    """Threads only append to it. A forked child fills one of its own, which is then absorbed."""

    writes: list[Write] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    complaints: list[str] = field(default_factory=list)

    def absorb(self, other):
        for name, items in vars(other).items():
            getattr(self, name).extend(items)


def fingerprint(value):
    return value.shape, zlib.crc32(np.ascontiguousarray(value))


def wrong_answers(ledger, first_revision, first_values):
    """Replay the acknowledged writes in order, and describe each answer that differs."""
    writes = sorted(ledger.writes, key=lambda write: write.revision)
    numbers = [write.revision for write in writes]
    if numbers != list(range(first_revision + 1, first_revision + 1 + len(writes))):
        return ["the acknowledged revisions have a gap or a repeat"]
    unchecked = defaultdict(list)
    for answer in ledger.answers:
        unchecked[answer.revision].append(answer)
    targets = {write.content for write in writes if write.kind == "revert"}
    main, claims, past, wrong = dict(first_values), {}, {}, []
    for write in [Write(first_revision, MAIN, "commit", []), *writes]:
        if write.kind == "revert":
            main = dict(past[write.content])
        elif write.kind == "merge":
            main, claims = main | claims, {}
        else:
            changed = main if write.line == MAIN else claims
            for operation in write.content:
                before = changed.get(operation.name, main[operation.name])
                changed[operation.name] = _applied(before, operation)
        if write.revision in targets:
            past[write.revision] = dict(main)
        for answer in unchecked.pop(write.revision, []):
            if not _is_right(answer, main if answer.line == MAIN else main | claims):
                wrong.append(f"{answer.reader} is wrong at {answer.line} {answer.revision}")
    return wrong + [f"revision {number} was read, but never acknowledged" for number in unchecked]


def _applied(value, operation):
    if operation.op == "append":
        return np.concatenate([value, operation.value])
    value, where = value.copy(), ... if operation.indices is None else operation.indices
    value[where] = _ARITHMETIC[operation.op](value[where], operation.value)
    return value


def _is_right(answer, values):
    if isinstance(answer.found, dict):
        rows = ... if answer.rows is None else answer.rows
        return answer.found == {name: fingerprint(values[name][rows]) for name in answer.found}
    logits = values["embedding"][answer.rows] @ values["head/kernel"] + values["head/bias"]
    return np.allclose(answer.found, 1 / (1 + np.exp(-logits[:, 0])), atol=1e-5)
