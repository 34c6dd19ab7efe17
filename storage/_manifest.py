"""Which variables a revision has and where their bytes are, as rows of the `changes` table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import orjson

from ..tensor import VariableInfo
from ..tensor.records import info_from_json, info_to_json
from ..tensor.variables import Variables
from ._files import Blob
from ._schema import changes

ENTRY_COLUMNS = [column for column in changes.c if not column.name.endswith("_data")][2:]


class Entry(NamedTuple):
    """One change of one variable; with no `info`, its removal.

    The value is `base`, which the row at `base_revision` stored, plus the deltas of that row and
    each later one. `parent` is the revision that `delta` applies to, and `chain` what replaying
    them all costs, in bytes.
    """

    name: str
    revision: int
    info: VariableInfo | None
    parent: int = 0
    chain: int = 0
    base_revision: int = 0
    base: Blob | None = None
    delta: Blob | None = None

    @staticmethod
    def from_row(row: Sequence[Any]) -> "Entry":
        name, revision, info, parent, chain, base_revision = row[:6]
        base = Blob(*row[6:9]) if row[6] else None
        delta = Blob(*row[9:12]) if row[9] else None
        info = info and info_from_json(name, orjson.loads(info))
        return Entry(name, revision, info, parent, chain, base_revision, base, delta)

    def to_row(self) -> dict[str, Any]:
        info = self.info and orjson.dumps(info_to_json(self.info)).decode()
        nothing = (None, 0, None)
        values = (*self[:2], info, *self[3:6], *(self.base or nothing), *(self.delta or nothing))
        return dict(zip(_ENTRY_NAMES, values, strict=True))


_ENTRY_NAMES = [str(column.name) for column in ENTRY_COLUMNS]


@dataclass(frozen=True)
class Manifest:
    """Immutable. Successors share `_settled`, so a commit does not copy every variable's entry."""

    revision: int
    variables: Variables
    _settled: Mapping[str, Entry]
    _recent: Mapping[str, Entry]

    def __contains__(self, name: str) -> bool:
        entry = self._recent.get(name) or self._settled.get(name)
        return bool(entry and entry.info)

    def entry(self, name: str) -> Entry:
        return self._recent.get(name) or self._settled[name]

    def after(self, revision: int, entries: Sequence[Entry]) -> "Manifest":
        """The manifest at `revision`, which `entries` lead to, in order."""
        variables = self.variables.updated({entry.name: entry.info for entry in entries})
        if variables is not self.variables:  # One order, however a process got here.
            variables = Variables(sorted(variables.stored(), key=attrgetter("name")))
        settled, recent = self._settled, {**self._recent, **{e.name: e for e in entries}}
        if len(recent) ** 2 > len(settled):
            settled, recent = {n: e for n, e in {**settled, **recent}.items() if e.info}, {}
        return Manifest(revision, variables, settled, recent)


EMPTY = Manifest(0, Variables(), {}, {})
