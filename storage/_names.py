"""The catalog's small records: listing models, and changing labels, states and what exists."""

from collections.abc import Mapping
from datetime import UTC, datetime

import orjson
from sqlalchemy import and_, delete, select, update

from ..runtime import Label, ModelInfo, Revision, VersionInfo
from ..runtime.names import check_name, check_number
from ..runtime.records import VersionState
from ..tensor import FailedPreconditionError, InvalidArgumentError
from ._catalog import Address, Catalog
from ._commit import Committed, put_label
from ._schema import changes, labels, origins, receipts, revisions, versions
from .records import Origin


def list_models(catalog: Catalog, only: str | None = None) -> list[ModelInfo]:
    found: dict[str, ModelInfo] = {}
    v, wanted = versions.c, {"model": only} if only else {}
    with catalog.connect() as connection, catalog.db.frozen(connection):
        query = select(v.model, v.version, v.state, v.revision).filter_by(**wanted)
        for model, *fields in connection.execute(query.order_by(v.version)):
            found.setdefault(model, ModelInfo(model, [], {})).versions.append(VersionInfo(*fields))
        query = select(labels).filter_by(**wanted).order_by(labels.c.label)
        for model, label, version, revision in connection.execute(query):
            found[model].labels[label] = Label(version, revision)
    return [found[name] for name in sorted(found)]


def list_revisions(
    catalog: Catalog, address: Address, before: int | None, limit: int
) -> list[Revision]:
    check_number("revision", before)
    check_number("limit", limit)
    head, r = catalog.head(address), revisions.c
    newest = head.revision if before is None else min(head.revision, before - 1)
    query = select(r.revision, r.time, r.message, r.changed, r.names)
    query = query.filter_by(model=head.model, version=head.version).where(r.revision <= newest)
    return [
        Revision(head.version, at, datetime.fromtimestamp(time, UTC), text, n, orjson.loads(names))
        for at, time, text, n, names in catalog.db.all(
            query.order_by(r.revision.desc()).limit(min(limit, (1 << 31) - 1))  # PostgreSQL's most.
        )
    ]


def list_origins(catalog: Catalog, model: str) -> dict[int, Origin]:
    o, v = origins.c, versions.c
    query = select(o.version, o.stamp, o.born, v.state).where(o.model == model)
    query = query.outerjoin(versions, and_(v.model == o.model, v.born == o.born))
    return {version: Origin(*fields) for version, *fields in catalog.db.all(query)}


def set_states(catalog: Catalog, model: str, states: Mapping[int, VersionState]) -> None:
    with catalog.turn(model) as connection, catalog.write(connection, model):
        for version, state in states.items():
            row = update(versions).filter_by(model=model, version=version)
            connection.execute(row.values(state=state))


def set_label(
    catalog: Catalog, model: str, label: str, version: int | None, revision: int | None
) -> Committed:
    check_name("label", label)
    if version is None and revision is None:
        raise InvalidArgumentError("a label needs a version to follow or a revision to pin")
    with catalog.turn(model) as connection:
        head = catalog.head(Address(model, version), revision)
        with catalog.write(connection, model):
            put_label(connection, model, label, head.version, revision)
    return Committed(head.version, head.revision)


def remove_label(catalog: Catalog, model: str, label: str) -> None:
    with catalog.turn(model) as connection:
        catalog.head(Address(model, label=label))
        with catalog.write(connection, model):
            connection.execute(delete(labels).filter_by(model=model, label=label))


def remove(catalog: Catalog, address: Address) -> None:
    """Delete a version, or the whole model. Clean-up removes the files."""
    model = address.model
    if address.label is not None:
        raise InvalidArgumentError("delete takes a model or a version; use remove_label for labels")
    key = {"model": model} | ({} if address.version is None else {"version": address.version})
    with catalog.turn(model) as connection:
        doomed = connection.scalars(select(versions.c.born).filter_by(**key)).all()
        if not doomed:
            catalog.head(address)
        named = connection.scalars(select(labels.c.label).filter_by(**key)).all()
        if named and address.version is not None:
            raise FailedPreconditionError(
                f"version {address.version} of model {model!r} has the labels "
                f"{', '.join(sorted(named))}; move or remove them first"
            )
        with catalog.write(connection, model):
            for table in (labels, changes, revisions, receipts, versions):
                connection.execute(delete(table).filter_by(**key))
    for born in doomed:
        catalog.open_versions.pop((model, born), None)
