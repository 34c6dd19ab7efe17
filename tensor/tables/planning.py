"""Turn a commit's insertions and removals into writes to variables, and check its ids."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .._errors import InvalidArgumentError, MismatchError
from ..dtypes import Array
from ..operations import Operation
from ..source import Source
from ..spec import format_shape
from .comparison import unequal_rows
from .contents import Contents, Write
from .layout import Bound, Entries, Table
from .view import checked_array


class _Pending:
    """One table's operations so far. `last` has each key's row among `values`, or -1 if removed."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.last: dict[Any, int] = {}
        self._values = [
            np.empty((0, *contents.table.value_shape), contents.table.value_dtype.numpy)
        ]
        self._count = 0

    def insert(self, keys: list[Any], values: Array) -> None:
        self.last.update(zip(keys, range(self._count, self._count + len(keys)), strict=True))
        self._values.append(values)
        self._count += len(keys)

    def remove(self, keys: list[Any]) -> None:
        self.last.update(dict.fromkeys(keys, -1))

    def net(self) -> "_Net":
        keys = np.fromiter(self.last, self.contents.table.key_dtype.numpy, len(self.last))
        rows = np.fromiter(self.last.values(), np.int64, len(keys))
        old, found = self.contents.find(keys)
        is_set = rows >= 0
        values = np.concatenate(self._values)[rows[is_set]]
        differs = ~found[is_set] | unequal_rows(old[is_set], values)
        is_lost = found & ~is_set
        is_lost[np.flatnonzero(is_set)[differs]] = found[is_set][differs]
        inserted = Entries(keys[is_set][differs], values[differs])
        return _Net(inserted, keys[found & ~is_set], Entries(keys[is_lost], old[is_lost]))


class _Net:
    """What really changes in a table. `lost` are the entries that are removed or replaced."""

    def __init__(self, inserted: Entries, removed: Array, lost: Entries) -> None:
        self.inserted = inserted
        self.removed = removed
        self.lost = lost

    @property
    def growth(self) -> int:
        return len(self.inserted.keys) - len(self.lost.keys)

    def __bool__(self) -> bool:
        return bool(len(self.inserted.keys) or len(self.removed))


class TablePlan:
    """One commit's changes of tables. It belongs to one call of `evaluate`."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._tables = source.tables
        self._pending: dict[str, _Pending] = {}

    def step(self, operation: Operation) -> None:
        pending = self._pending_of(operation.name)
        table = pending.contents.table
        keys = checked_array("keys", operation.keys, table.key_dtype)
        if keys.ndim > 1:
            raise InvalidArgumentError(
                f"expected a list of keys, found shape {format_shape(keys.shape)}; flatten them"
            )
        listed = keys.reshape(-1).tolist()
        if operation.op == "remove":
            pending.remove(listed)
            return
        values = checked_array("values", operation.value, table.value_dtype)
        shape = keys.shape + table.value_shape
        if values.shape != shape and (listed or values.size):
            raise InvalidArgumentError(
                f"expected values of shape {format_shape(shape)}, one for each key, "
                f"found {format_shape(values.shape)}"
            )
        values = values.reshape(len(listed), *table.value_shape)
        _check_keys(table, listed, values)
        pending.insert(listed, values)

    def finish(self, lengths: Mapping[str, int]) -> list[Write]:
        """`lengths` has the rows that the commit leaves each variable whose length it changes."""
        nets = {name: pending.net() for name, pending in self._pending.items()}
        given = {name: set(pending.last) for name, pending in self._pending.items()}
        followers: set[str] = set()
        for name, net in nets.items():
            if net:
                followers.update(self._spread(self._tables.declared[name], net, given))
        nets.update((name, self._pending[name].net()) for name in sorted(followers))
        nets = {name: net for name, net in nets.items() if net}
        shrunk = {n for n, rows in lengths.items() if rows < self._source.variables[n].shape[0]}
        problems = [
            (table.name, problem)
            for table in (self._tables.declared.values() if nets or shrunk else ())
            for bound in table.bounds
            if not table.unreadable
            for problem in self._past(table, bound, nets.get(table.name), lengths, shrunk)
        ]
        if problems:
            raise MismatchError.of(list(dict.fromkeys(problems)))
        return [
            write
            for name, net in nets.items()
            for write in self._pending[name].contents.writes(net.inserted, net.removed)
        ]

    def _pending_of(self, name: str) -> _Pending:
        if name not in self._pending:
            contents = self._tables.contents(name)
            if contents.table.fixed:
                raise InvalidArgumentError(
                    f"table {name!r} cannot change while it is served: {contents.table.fixed}; "
                    "export the model again"
                )
            self._pending[name] = _Pending(contents)
        return self._pending[name]

    def _spread(self, table: Table, net: _Net, given: Mapping[str, set[Any]]) -> Iterator[str]:
        """Repeat a change in the tables that must agree, but for keys that are set there."""
        for name in table.twins + table.inverses:
            try:
                other = self._pending_of(name)
            except InvalidArgumentError as error:
                raise MismatchError.of([(table.name, f"it must agree with {error}")]) from None
            if name in table.twins:
                removed, (keys, values) = net.removed, net.inserted
            else:
                held, found = other.contents.find(net.lost.values)
                removed = net.lost.values[found & (held == net.lost.keys)]
                values, keys = net.inserted
            own = given.get(name, set())
            other.remove([key for key in removed.tolist() if key not in own])
            is_free = np.fromiter((key not in own for key in keys.tolist()), bool, len(keys))
            other.insert(keys[is_free].tolist(), values[is_free])
            yield name

    def _past(
        self,
        table: Table,
        bound: Bound,
        net: _Net | None,
        lengths: Mapping[str, int],
        shrunk: set[str],
    ) -> Iterator[str]:
        """Complaints about ids that the commit would leave past a bound."""
        has_shrunk = bound.variable in shrunk
        if not net and not has_shrunk:
            return
        if bound.variable is None:
            limit = bound.limit
            place = f"the {limit} ids that the graph's {bound.op!r} takes; export the model again"
        else:
            limit = lengths.get(bound.variable, self._source.variables[bound.variable].shape[0])
            place = (
                f"the {limit} rows of {bound.variable!r}; give it enough rows in the same commit"
            )
        contents = self._tables.contents(table.name)
        checked = [net.inserted] if net else []
        if has_shrunk:
            keys, values = contents.read()
            lost = set(net.lost.keys.tolist() if net else ())
            past = np.flatnonzero(
                (values >= limit).reshape(len(keys), -1).any(1) if len(keys) else []
            )
            past = past[[key not in lost for key in keys[past].tolist()]] if len(past) else past
            checked.append(Entries(keys[past], values[past]))
        for keys, values in checked:
            if values.size and values.max() >= limit:
                at = np.unravel_index(values.argmax(), values.shape)[0]
                yield f"key {keys.tolist()[at]!r} would have the id {values.max()}, past {place}"
        size = contents.size + (net.growth if net else 0)
        if table.buckets and size + table.buckets > limit and (has_shrunk or size > contents.size):
            last = size + table.buckets - 1
            yield f"unknown keys would get the ids {size} to {last}, past {place}"


def _check_keys(table: Table, keys: list[Any], values: Array) -> None:
    last = dict(zip(keys, range(len(keys)), strict=True))
    if len(last) < len(keys):
        differs = unequal_rows(values, values[[last[key] for key in keys]])
        if differs.any():
            key = keys[int(differs.argmax())]
            raise InvalidArgumentError(
                f"key {key!r} is given twice, with different values; drop one"
            )
    for marker in (table.markers.empty, table.markers.deleted) if table.markers else ():
        if marker in last:
            raise InvalidArgumentError(
                f"the table marks its free buckets with the key {marker!r}; use another key"
            )
