"""Copy a live store, history included, into an empty one of either kind."""

from sqlalchemy import delete, insert, select

from ..tensor import AlreadyExistsError, DataLossError
from ..tensor.source import Progress
from ._catalog import FILES_LOCK, Catalog
from ._files import checked
from ._schema import models, settings, tables
from ._verify import blobs, broken_chains


def backup(old: Catalog, new: Catalog, progress: Progress | None) -> None:
    """The copy keeps its own identity: from here on, its revisions are other ones."""
    if new.identity == old.identity or new.db.all(select(models).limit(1)):
        raise AlreadyExistsError("the destination already holds models; choose an empty one")
    with (
        old.connect() as reading,
        old.db.lock(reading, FILES_LOCK, shared=True),
        new.connect() as writing,
        new.db.lock(writing, FILES_LOCK, shared=True),
        new.db.transaction(writing),
    ):
        with old.db.frozen(reading):
            copied = settings.c.name.startswith("keep_")
            writing.execute(delete(settings).where(copied))
            for table in tables.sorted_tables:
                query = select(table).where(copied) if table is settings else select(table)
                for rows in old.db.stream(reading, query):
                    writing.execute(insert(table), [row._asdict() for row in rows])
        if problems := broken_chains(writing):
            raise DataLossError(f"cannot back up {problems[0]}")
        done: set[str] = set()
        for owner, blob, inline, dtype, shape in blobs(new.db, writing):
            try:
                if not blob.file:
                    checked(inline or b"", blob, dtype, shape)
                elif blob.file not in done:
                    data = old.files.get(blob, dtype, shape, cached=False)
                    new.files.put([data], blob.size, dtype, shape, cached=False)
                    done.add(blob.file)
            except DataLossError as error:
                raise DataLossError(f"cannot back up {owner}: {error}") from None
            if progress:
                progress(blob.size)
        new.files.sync()
