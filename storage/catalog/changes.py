"""One change of one variable, as a row of the log holds it."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import orjson

from ...tensor import VariableInfo
from ...tensor.arrays import Buffer
from ...tensor.variables import info_from_json, info_to_json
from ..records import VersionId
from .schema import changes

Kind = Literal["whole", "delta", "link", "removed", "released", "merged"]
"""
- whole: the value is its base.
- delta: the value is its parent's with a delta. The parent is what its line showed just before
  or, once deltas were merged, earlier. The delta holds all that was written in between.
- link: the value is its parent's, which may be of any time or line.
- removed: the variable was destroyed.
- released: a branch follows the main line in this variable again.
- merged: the same, and the main line has just taken the branch's value.
"""

COLUMNS = [c for c in changes.c if c.name not in ("model", "born", "base_data", "delta_data")]
"""`LogEntry.from_row` reads these columns."""


class Blob(NamedTuple):
    """Stored bytes. They lie in the file with the key `file`, in `segments`, or else in the row."""

    digest: str
    size: int
    file: str | None = None
    segments: tuple["Blob", ...] = ()

    @property
    def is_inline(self) -> bool:
        return not (self.file or self.segments)


def parse_segments(text: str | None) -> tuple[Blob, ...]:
    if not text:
        return ()
    return tuple(Blob(digest, size, f"{digest}.h5") for digest, size in orjson.loads(text))


def _segments_text(base: Blob | None) -> str | None:
    if not base or not base.segments:
        return None
    return orjson.dumps([(segment.digest, segment.size) for segment in base.segments]).decode()


@dataclass(slots=True, unsafe_hash=True)  # It never changes, but frozen it is slow to make.
class LogEntry:
    """A row without its bytes. Its name and revision identify a value within a version.

    `parent` is the revision of the entry that it builds on. Any entry may have a `base`, which is
    its whole value; a delta may gain or lose one later. On a branch, `claimed_from` is the revision
    of the main line's entry when the branch first wrote the variable, or 0 if there was none.
    """

    name: str
    line: int
    revision: int
    epoch: int
    kind: Kind
    info: VariableInfo | None = None
    parent: int = 0
    claimed_from: int = 0
    base: Blob | None = None
    delta: Blob | None = None

    @property
    def variable(self) -> VariableInfo:
        assert self.info, "only an entry with a value has one"
        return self.info

    @staticmethod
    def from_row(row: Any) -> "LogEntry":
        base = None
        if row.base_digest:
            segments = parse_segments(row.base_segments)
            base = Blob(row.base_digest, row.base_size, row.base_file, segments)
        return LogEntry(
            name=row.name,
            line=row.line,
            revision=row.revision,
            epoch=row.epoch,
            kind=row.kind,
            info=_parse_info(row.name, row.info) if row.info else None,
            parent=row.parent,
            claimed_from=row.claimed_from,
            base=base,
            delta=Blob(row.delta_digest, row.delta_size, row.delta_file)
            if row.delta_digest
            else None,
        )

    def to_row(
        self, version: VersionId, base_data: Buffer | None, delta_data: Buffer | None
    ) -> dict[str, Any]:
        return {
            "model": version.model,
            "born": version.born,
            "line": self.line,
            "revision": self.revision,
            "name": self.name,
            "epoch": self.epoch,
            "kind": self.kind,
            "info": orjson.dumps(info_to_json(self.info)).decode() if self.info else None,
            "parent": self.parent,
            "claimed_from": self.claimed_from,
            "base_digest": self.base.digest if self.base else None,
            "base_size": self.base.size if self.base else 0,
            "base_file": self.base.file if self.base else None,
            "delta_digest": self.delta.digest if self.delta else None,
            "delta_size": self.delta.size if self.delta else 0,
            "delta_file": self.delta.file if self.delta else None,
            "base_data": base_data,
            "delta_data": delta_data,
            "base_segments": _segments_text(self.base),
        }


@lru_cache(1024)
def _parse_info(name: str, text: str) -> VariableInfo:
    """Parse a row's `info`. It is cached, since a variable's rows mostly repeat one text."""
    return info_from_json(name, orjson.loads(text))
