"""What a follower needs to get from one revision to a later one."""

from collections import defaultdict
from contextlib import suppress

from ..runtime import Change, Changes
from ..tensor import DataLossError
from ..tensor.delta import Delta
from ._catalog import Catalog, Head
from ._manifest import Entry


def changes_since(catalog: Catalog, head: Head, since: int, store: str | None) -> Changes:
    def answer(reset: str | None, steps: list[Change]) -> Changes:
        return Changes(catalog.identity, head.version, head.revision, reset, steps)

    if store not in (None, catalog.identity):
        return answer(f"revision {since} is of another store", [])
    if since == head.revision:
        return answer(None, [])
    source = catalog.open(head)
    log = source.owner.log
    if not head.born <= since < head.revision or not log.has(since):
        reason = "has expired, or is not" if head.born <= since < head.revision else "is not"
        return answer(f"revision {since} {reason} in the history of version {head.version}", [])
    if (entries := log.entries_between(since, head.revision)) is None:
        return answer(f"the changes after revision {since} have been cleaned up", [])
    by_name: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_name[entry.name].append(entry)
    steps: list[Change] = []
    for name, chain in by_name.items():
        last = chain[-1]
        cost = sum(entry.delta.size if entry.delta else float("inf") for entry in chain)
        if last.info and cost < last.info.nbytes:
            deltas: list[tuple[int, Delta]] = []
            with suppress(DataLossError):
                deltas = list(log.deltas(last, chain[0].parent, last.info.dtype))
            # Any that clean-up has just taken are made up for by the whole value.
            if len(deltas) == len(chain):
                steps += [Change(name, revision, last.info, delta) for revision, delta in deltas]
                continue
        value = source.read(name) if last.info else None
        steps.append(Change(name, last.revision, last.info, value=value))
    return answer(None, steps)
