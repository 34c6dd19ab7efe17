"""Remove the files that the catalog does not mention. No writer waits for this, nor it for them."""

from sqlalchemy import bindparam, delete, select

from ..catalog.database import Session
from ..catalog.descriptions import Description
from ..catalog.schema import changes, descriptions, files
from ..values.files import FILE_NAME, Files
from ..values.lease import lease_lock

READERS_LOCK = "readers"
"""Shared by those who read the files of one past state of the catalog, such as a backup."""

_c = changes.c
_NAMES = select(files.c.key, files.c.name)
_KEYS = select(_c.base_file, _c.delta_file).where(
    _c.base_file.is_not(None) | _c.delta_file.is_not(None)
)
_DESCRIPTIONS = select(descriptions.c.description)
_CONDEMN = delete(files).filter_by(key=bindparam("key"), name=bindparam("name"))


def sweep(session: Session, stored: Files) -> list[int]:
    """Returns the sizes of the files that went."""
    local = {name: stat.st_size for name, stat in stored.local_files().items()}
    sizes = stored.objects.sizes() if stored.objects else local
    _condemn_unused(session)
    unknown = {*local, *sizes} - {row.name for row in session.all(_NAMES)}
    leases = {name: match["lease"] for name in unknown if (match := FILE_NAME.fullmatch(name))}
    ended = {lease for lease in set(leases.values()) if not lease or _has_ended(session, lease)}
    # Only a lease's own job can make the catalog mention its files, and it may just have.
    unknown -= {row.name for row in session.all(_NAMES)}
    doomed = sorted(name for name, lease in leases.items() if name in unknown and lease in ended)
    for name in doomed:
        stored.remove(name)
    return [sizes[name] for name in doomed if name in sizes]


def _condemn_unused(session: Session) -> None:
    """Whoever uses one of these keys anew gives it another name, so the row then stays."""
    with session.db.frozen(session):
        used = {key for row in session.all(_KEYS) for key in row}
        for row in session.all(_DESCRIPTIONS):
            used.update(b.file for b in Description.parse(row.description).attachments.values())
        unused = [row._asdict() for row in session.all(_NAMES) if row.key not in used]
    if unused and (unlock := session.db.try_lock(session, READERS_LOCK)):
        try:
            with session.db.transaction(session, frees_space=True):
                session.run_many(_CONDEMN, sorted(unused, key=lambda row: row["key"]))
        finally:
            unlock()


def _has_ended(session: Session, lease: str) -> bool:
    unlock = session.db.try_lock(session, lease_lock(lease))
    if unlock:
        unlock()
    return bool(unlock)
