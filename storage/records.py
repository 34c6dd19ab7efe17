"""The plain records that go in and out of the store's door, `backend.py`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..runtime import Revision
from ..runtime.names import check_address
from ..runtime.records import VersionState
from ..tensor import Operation, TensorSpec


@dataclass(frozen=True, slots=True)
class Address:
    """A model, narrowed to a version or a label; alone, its highest available version."""

    model: str
    version: int | None = None
    label: str | None = None

    def __post_init__(self) -> None:
        check_address(self.model, self.version, self.label)


class Head(NamedTuple):
    """What an address means right now.

    `born` is the version's first revision, which tells apart imports that had the same number.
    `pinned` says that a label holds `revision`, so it is read-only.
    """

    model: str
    version: int
    born: int
    revision: int
    state: VersionState
    pinned: bool


class Committed(NamedTuple):
    version: int
    revision: int


@dataclass(frozen=True)
class Commit:
    """Operations to apply in order, all or none. The fields are those of `Model.commit`.

    `precondition` is given `tag_of`, which has the parent revision's tag of each variable. It runs
    on the model's own thread just before the operations, and refuses the commit by raising.
    """

    operations: Sequence[Operation]
    if_revision: int | None = None
    message: str = ""
    set_label: str | None = None
    idempotency_key: str | None = None
    precondition: Callable[[Callable[[str], str]], None] | None = None


@dataclass(frozen=True)
class Revert:
    """A commit that makes the newest revision equal to `revision`."""

    revision: int
    if_revision: int | None = None
    message: str = ""
    idempotency_key: str | None = None


@dataclass(frozen=True)
class Arrival:
    """How a version comes in.

    A `stamp` stands for the watched files that it is read from. Files that were imported before
    are not imported again, even if the version was deleted since. An `idempotency_key` comes with
    the `digest` of what was sent.
    """

    state: VersionState = "AVAILABLE"
    uploaded: bool = False
    stamp: str | None = None
    idempotency_key: str | None = None
    digest: str = ""


class Origin(NamedTuple):
    """Watched files that were imported. `state` is None if that version was deleted since."""

    stamp: str
    born: int
    state: VersionState | None


@dataclass(frozen=True)
class Touched:
    """One variable across two revisions. The counts are those of `diff`."""

    name: str
    before: TensorSpec | None
    after: TensorSpec | None
    kind: Literal["added", "removed", "changed", "reshaped", "retyped"]
    elements_changed: int | None = None
    rows_changed: int | None = None
    max_error: float | None = None
    new_non_finite: int | None = None
    first_rows: list[int] | None = None


@dataclass(frozen=True)
class Comparison:
    """A revision beside the nearest earlier one that is kept, which is `previous`.

    `changed` counts the variables that were written between them, and `variables` is one page of
    those. `next` is the name that the following page comes after.
    """

    revision: Revision
    previous: int | None
    changed: int
    variables: list[Touched]
    next: str | None


@dataclass(frozen=True)
class Cleaned:
    """What a clean-up removed."""

    revisions: int
    files: int
    file_bytes: int
