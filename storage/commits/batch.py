"""What evaluated commits add to the catalog and, after its transaction, to memory."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import orjson
from sqlalchemy import bindparam, insert, update

from ...tensor.variables import is_training, shown_name
from ..catalog.database import Session
from ..catalog.schema import changes, labels, revisions, versions
from ..history.revision import StoredRevision
from ..history.versions import Versions
from ..records import MAIN, Position
from ..values.cache import Values
from ..values.state import State
from .defaults import COMMITS
from .receipts import ADD_RECEIPT
from .stage import Staged
from .turn import Turn

_NAMES_LOGGED = 100

_POINT: dict[str, Any] = {"revision": bindparam("new_revision"), "epoch": bindparam("new_epoch")}
_ADVANCE_MAIN = (
    update(versions)
    .filter_by(model=bindparam("name"), born=bindparam("key"))
    .values(_POINT | {"commits": COMMITS + bindparam("added")})
)
_ADVANCE_BRANCH = (
    update(labels)
    .filter_by(model=bindparam("name"), line=bindparam("key"), kind="branch")
    .values(_POINT)
)
_MARK_LANDMARK = (
    update(revisions)
    .filter_by(model=bindparam("name"), revision=bindparam("number"))
    .values(replaced=bindparam("now"))
)
ADD_CHANGE, ADD_REVISION = insert(changes), insert(revisions)

Row = dict[str, Any]


def revision_row(
    turn: Turn,
    version: int,
    position: Position,
    parent: int | None,
    names: Sequence[str],
    message: str,
    author: str | None,
) -> Row:
    shown = list(dict.fromkeys(shown_name(name) for name in names if not is_training(name)))
    return {
        "model": turn.model,
        "revision": position.own.revision,
        "epoch": position.own.epoch,
        "version": version,
        "line": position.line,
        "main_revision": position.main.revision,
        "main_epoch": position.main.epoch,
        "parent": parent,
        "time": turn.now,
        "author": author,
        "message": message,
        "changed": len(shown),
        "names": orjson.dumps(shown[:_NAMES_LOGGED]).decode(),
    }


class Batch:
    """The rows and states that a group's commits add. It belongs to that group's thread.

    `tips` has each line's last commit, by its version's `born` and its line. `receipts` go by key.
    `size` counts the bytes of values in the rows.
    """

    def __init__(self) -> None:
        self.made: list[tuple[StoredRevision, list[Staged]]] = []
        self.tips: dict[tuple[int, int], StoredRevision] = {}
        self.revisions: list[Row] = []
        self.receipts: dict[str, Row] = {}
        self.landmarks: list[Row] = []
        self.size = 0
        self._changes: list[Row] = []
        self._commits = Counter[tuple[int, int]]()

    def add(self, revision: StoredRevision, staged: list[Staged]) -> None:
        version = revision.owner.log.version
        for entry, _, base_data, delta_data in staged:
            self._changes.append(entry.to_row(version, base_data, delta_data))
            self.size += len(base_data or b"") + len(delta_data or b"")
        self.tips[version.born, revision.position.line] = revision
        self._commits[version.born, revision.position.line] += 1
        self.made.append((revision, staged))

    def insert(self, session: Session) -> None:
        """Add the rows, and move each line to its last commit. Call this in a transaction."""
        for (born, line), tip in self.tips.items():
            revision, epoch = tip.position.own
            point = {"name": tip.model, "new_revision": revision, "new_epoch": epoch}
            if line == MAIN:
                session.run(_ADVANCE_MAIN, **point, key=born, added=self._commits[born, line])
            else:
                session.run(_ADVANCE_BRANCH, **point, key=line)
        session.run_many(ADD_REVISION, self.revisions)
        session.run_many(_MARK_LANDMARK, self.landmarks)
        session.run_many(ADD_CHANGE, self._changes)
        session.run_many(ADD_RECEIPT, list(self.receipts.values()))

    def publish(self, opened: Versions, on_long_chain: Callable[[Values, State], None]) -> None:
        """Give this process's readers the new values, once the transaction has succeeded."""
        newest: dict[tuple[Values, int, str], State] = {}
        for revision, staged in self.made:
            values = revision.owner.values
            for entry, state, _, _ in staged:
                if state:
                    values.committed(state)
                    newest[values, entry.line, entry.name] = state
                else:
                    values.drop_newest(entry)
        for (values, _, _), state in newest.items():
            if state.wants_base:
                on_long_chain(values, state)
        for tip in self.tips.values():
            opened.committed(tip)
