"""Which file holds the bytes of each key now. Rows know only keys, which are content's digests."""

from collections.abc import Mapping

from sqlalchemy import bindparam, select, text

from .database import Session
from .schema import files

_NAME = select(files.c.name).where(files.c.key == bindparam("key"))
_RECORD = text(
    "INSERT INTO stored_files (key, name) VALUES (:key, :name) "
    "ON CONFLICT (key) DO UPDATE SET name = excluded.name"
).bindparams(key="", name="")


def file_name(session: Session, key: str) -> str | None:
    row = session.one(_NAME, key=key)
    return row.name if row else None


def record_files(session: Session, names: Mapping[str, str]) -> None:
    """In a transaction, make these the files of their keys. Clean-up removes those they replace."""
    # In one order, so that two writers of the same files cannot deadlock.
    session.run_many(_RECORD, [{"key": key, "name": names[key]} for key in sorted(names)])
