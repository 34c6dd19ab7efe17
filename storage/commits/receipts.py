"""Idempotency keys: a repeated request gets the first one's answer, and changes nothing."""

import sys
from functools import cache
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from fastcrc import crc32
from sqlalchemy import bindparam, insert, select

from ...base import ConflictError, InvalidArgumentError, about
from ...tensor import Operation
from ...tensor.arrays import Hasher, is_typed, to_array, to_buffer
from ..catalog.database import Session
from ..catalog.schema import receipts
from ..records import MAIN, Address, Commit, Committed, Merge, Revert, Write

_MAX_KEY = 255
_OPTIONS = ("state", "branches", "freeze", "if_main_revision")

_r = receipts.c
_RECEIPT = select(_r.request, _r.version, _r.revision).where(
    _r.model == bindparam("model"), _r.key == bindparam("key")
)
ADD_RECEIPT = insert(receipts)

KEYS_AT_ONCE = 32
_KEY_NAMES = [f"key_{number}" for number in range(KEYS_AT_ONCE)]
_USED = select(_r.key).where(
    _r.model == bindparam("model"), _r.key.in_([bindparam(name) for name in _KEY_NAMES])
)


def unused_keys(session: Session, model: str, keys: list[str]) -> set[str]:
    """Return those of up to KEYS_AT_ONCE keys that surely have no receipt."""
    plain = [key for key in keys if len(key) <= _MAX_KEY and key.isascii() and key.isprintable()]
    asked = dict(zip(_KEY_NAMES, cycle(plain), strict=False))
    used = session.all(_USED, model=model, **asked) if plain else ()
    return set(plain).difference(row.key for row in used)


def check_text(what: str, text: str, limit: int) -> None:
    if len(text) > limit or "\0" in text or text.encode(errors="replace").decode() != text:
        raise InvalidArgumentError(
            f"{what} must be text of at most {limit} characters, with no NUL"
        )


class Receipt(NamedTuple):
    """A key, and a digest of the request that carried it.

    `line` is what the request's address leads to, or None if that is nothing. A label may come to
    mean another line, where the first answer does not hold. `owner` is set for a caller whose keys
    are its own.
    """

    model: str
    key: str
    request: str
    line: int | None = MAIN
    owner: str | None = None

    @property
    def stored_key(self) -> str:
        """The owner and the key. No header can hold a line break, so nobody can spell another's."""
        return self.key if self.owner is None else f"{self.owner}\n{self.key}"

    @staticmethod
    def of(
        address: Address,
        key: str,
        *request: object,
        line: int | None = MAIN,
        owner: str | None = None,
    ) -> "Receipt":
        check_text("an idempotency key", key, _MAX_KEY)
        described = (address.model, address.version, address.label), request
        text = ascii(described)
        if "..." in text:  # numpy cuts short an array within a list.
            with np.printoptions(threshold=sys.maxsize):
                text = ascii(described)
        return Receipt(address.model, key, Hasher().update(text.encode()).hexdigest(), line, owner)

    @staticmethod
    def of_write(address: Address, write: Write, line: int | None) -> "Receipt | None":
        key, shared = write.idempotency_key, (write.if_revision, write.message)
        if key is None:
            return None
        if isinstance(write, Commit):
            request = list(map(_summary, write.operations)), *shared, write.set_label
        elif isinstance(write, Revert):
            request = write.revision, *shared
        else:
            request = "merge", *shared, write.force
        # Only what is set is added, so that a request from before these fields stays the same.
        request += tuple((name, v) for name in _OPTIONS if (v := getattr(write, name, None)))
        # A tenant cannot know the keys of other writers, so it must not meet them.
        is_tenant = not isinstance(write, Merge) and write.branch_only
        owner = f"{write.author}\n{address.label}" if is_tenant else None
        return Receipt.of(address, key, *request, line=line, owner=owner)

    def find(self, session: Session) -> Committed | None:
        row = session.one(_RECEIPT, model=self.model, key=self.stored_key)
        return self.answer(row._asdict()) if row else None

    def answer(self, row: dict[str, Any]) -> Committed:
        """Return the first answer from this key's row, or raise if it does not hold here."""
        request, _, line = row["request"].partition(".")
        if request != self.request:
            used = "for another request"
        elif self.line not in (None, int(line or MAIN)):
            used = "on a line that this label no longer leads to"
        else:
            return Committed(row["version"], row["revision"])
        raise ConflictError(
            f"idempotency key {self.key!r} was used {used}, and made revision "
            f"{row['revision']}; nothing was applied now, so use a new key for each write"
        )

    def row(self, result: Committed, time: float) -> dict[str, Any]:
        request = f"{self.request}.{self.line}" if self.line else self.request
        fields = {"model": self.model, "key": self.stored_key, "request": request, "time": time}
        return fields | result._asdict()


@cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # numpy works it out anew each time.


def _summary(operation: Operation) -> dict[str, object]:
    """Describe an operation briefly. A CRC of each array is enough to notice a reused key."""
    fields = {name: value for name, value in vars(operation).items() if value is not None}
    for name, value in fields.items():
        if type(value) not in (str, bool) and is_typed(value) and not isinstance(value, type):
            with about(operation.name):
                array = to_array(value)
            fields[name] = _name_of(array.dtype), array.shape, crc32.iscsi(to_buffer(array))
    return fields
