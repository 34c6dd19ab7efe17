"""Where a graph's ids go, and which variables it only gathers rows of."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping

from ...tensor.tables.layout import Bound
from ._constants import Constant
from .dataflow import Dataflow, Edge, Op, reach

_ANY = range(1 << 31)
# Ops whose output has the ids of these inputs, rearranged or filtered but never changed.
_KEEP_IDS: dict[str, Container[int]] = {
    **dict.fromkeys(("ConcatV2", "Pack", "Merge", "While"), _ANY),
    **dict.fromkeys(("Select", "SelectV2", "If"), (1, 2)),
    **dict.fromkeys(("RaggedTensorToTensor", "SparseFillEmptyRows", "Split"), (1,)),
    "SparseToDense": (2,),
    **dict.fromkeys(("Cast", "Reshape", "ExpandDims", "Squeeze", "Transpose", "Tile"), (0,)),
    **dict.fromkeys(("Gather", "GatherV2", "GatherNd", "Slice", "StridedSlice", "Unpack"), (0,)),
    **dict.fromkeys(("Unique", "UniqueV2", "Pad", "PadV2", "SplitV", "Switch", "Enter"), (0,)),
}
_PORT_WITH_IDS = {
    "Unique": ("0", "y:0"),
    "UniqueV2": ("0", "y:0"),
    "SparseFillEmptyRows": ("1", "output_values:0"),
}
_KEEPS_ROWS = re.compile(r"ReadVariableOp|Cast|(Ref)?(Enter|Switch|Identity)")
_IGNORES_ROWS = re.compile(r"VarIsInitializedOp|IsVariableInitialized|DisableCopyOnRead")
_GATHERS = re.compile(r"(Resource)?Gather(V2)?|SparseSegment(Sum|Mean|SqrtN)(WithNumSegments)?")
_LOOKS_AT_TABLE = re.compile(r"LookupTable(Find|Size|Export|Insert|Remove|Import)(V2)?")
_FORWARDS = re.compile(r"(Ref)?(Enter|Switch|Identity)")
_ADDS = ("Add", "AddV2")
# Ops with a column for each id: which of their inputs are the ids, and the number of columns.
_WIDTH_INPUTS = {
    **dict.fromkeys(("OneHot", "DenseBincount", "Bincount"), (0, 1)),
    "RaggedBincount": (1, 2),
    "SparseBincount": (1, 3),
}


class IdFlow:
    """The uses that signatures and initializers make of things. `variables` names each node's.

    One thread at a time may use it.
    """

    def __init__(self, flow: Dataflow, variables: Mapping[Op, str]) -> None:
        self._variables = variables
        self._nodes: dict[str, list[Op]] = defaultdict(list)
        for op, name in variables.items():
            self._nodes[name].append(op)
        runs = flow.signatures.values()
        self._results = {op for run in runs for op in run.results}
        roots = [op for run in runs for op in (*run.results, *run.writes)]
        self._users: dict[Op, list[tuple[Op, int]]] = defaultdict(list)
        for op in reach(roots + flow.initializers):
            for position, edge in enumerate(op.inputs):
                self._users[edge.op].append((op, position))

    def users(self, op: Op) -> list[Op]:
        return [user for user, _ in self._users.get(op, ())]

    def table_users(self, table: Op) -> list[Op]:
        """The operations that take its handle, apart from those that fill it."""
        found = (user for user, _ in self._uses(table, _FORWARDS))
        return [user for user in found if user not in table.filled_by]

    def other_table_use(self, table: Op) -> Op | None:
        """An operation that gets at the entries in a way of its own, as a tokenizer does."""
        users = self.table_users(table)
        return next((user for user in users if not _LOOKS_AT_TABLE.fullmatch(user.kind)), None)

    def gathers(self, variable: str) -> list[Op]:
        uses = (use for node in self._nodes[variable] for use in self._uses(node, _KEEPS_ROWS))
        return [user for user, position in uses if position == 0 and _picks_rows(user)]

    def length_user(self, variable: str) -> str | None:
        """What depends on the variable's number of rows, if anything does."""
        for node in self._nodes[variable]:
            if node in self._results or not self._results.isdisjoint(self._reads(node)):
                return "a signature returns all of it"
            for user, position in self._uses(node, _KEEPS_ROWS):
                is_gather = position == 0 and _picks_rows(user)
                if not is_gather and not _IGNORES_ROWS.fullmatch(user.kind):
                    return f"the graph's {user.kind} {user.name!r} depends on its length"
        return None

    def length_constants(self, variable: str) -> list[Op]:
        """The constant copies of its shape, with which Keras 3 wraps negative ids around."""
        found: dict[Op, None] = {}
        for gather in self.gathers(variable):
            op = gather.inputs[1].op
            for kind, position in (("SelectV2", 1), ("AddV2", 1), ("Cast", 0), ("StridedSlice", 0)):
                if op.kind == kind and position < len(op.inputs):
                    op = op.inputs[position].op
                elif kind != "Cast":
                    break
            else:
                if op.kind == "Const":
                    found[op] = None
        return list(found)

    def bounds(self, table: Op) -> list[Bound]:
        """What the ids that the table gives must stay below."""
        found: dict[Bound, None] = {}
        for user, position in self._id_uses(self._lookups(table)):
            if bound := self._bound(user, position):
                found[bound] = None
        return list(found)

    def has_hidden_links(self, table: Op) -> bool:
        """Whether its ids may pick rows of a variable that `bounds` does not name."""
        bounds = self.bounds(table)
        linked = {bound.variable for bound in bounds}

        def goes_on(op: Op) -> list[Op]:
            return [] if self._gathered(op) in linked - {None} else self.users(op)

        reached = {self._gathered(op) for op in reach(self._lookups(table), goes_on)}
        return bool(self._lookups(table)) and (not bounds or bool(reached - linked - {None}))

    def buckets(self, table: Op) -> int:
        """How many ids after the table's size unknown keys are hashed to."""
        sizes = (user for user in self.table_users(table) if "TableSize" in user.kind)
        for add in (user for size in sizes for user in self.users(size) if user.kind in _ADDS):
            for hashed in (edge.op for edge in add.inputs):
                if "num_buckets" in hashed.attrs:
                    return hashed.attrs["num_buckets"].i
        return 0

    def _lookups(self, table: Op) -> list[Op]:
        return [user for user in self.table_users(table) if "TableFind" in user.kind]

    def _reads(self, op: Op) -> list[Op]:
        return [user for user in self.users(op) if _KEEPS_ROWS.fullmatch(user.kind)]

    def _uses(self, start: Op, through: re.Pattern[str]) -> Iterator[tuple[Op, int]]:
        """The users of `start`, and their inputs, seen through the ops that only hand it on."""
        seen, pending = {start}, [start]
        while pending:
            for user, position in self._users.get(pending.pop(), ()):
                if position or not through.fullmatch(user.kind) or user in self._results:
                    yield user, position
                elif user not in seen:
                    seen.add(user)
                    pending.append(user)

    def _id_uses(self, starts: list[Op]) -> Iterator[tuple[Op, int]]:
        seen, pending = set(starts), list(starts)
        while pending:
            op = pending.pop()
            for user, position in self._users.get(op, ()):
                if not _has_ids(user.inputs[position]):
                    continue
                yield user, position
                if position in _KEEP_IDS.get(user.kind, ()) and user not in seen:
                    seen.add(user)
                    pending.append(user)

    def _bound(self, user: Op, position: int) -> Bound | None:
        if position == 1 and _picks_rows(user):
            if variable := self._gathered(user):
                return Bound(user.name, variable)
            constant = Constant.of(user.inputs[0].op)
            return (
                Bound(user.name, limit=constant.shape[0]) if constant and constant.shape else None
            )
        ids, width = _WIDTH_INPUTS.get(user.kind, (-1, 0))
        if position != ids or width >= len(user.inputs):
            return None
        op = user.inputs[width].op
        for candidate in (edge.op for edge in op.inputs) if op.kind == "Minimum" else (op,):
            limit = _scalar(candidate)
            if limit is not None:
                return Bound(user.name, limit=limit)
        return None

    def _gathered(self, op: Op) -> str | None:
        """The variable whose rows this operation picks."""
        if not _picks_rows(op):
            return None
        origin, seen = op.inputs[0].op, set[Op]()
        while _KEEPS_ROWS.fullmatch(origin.kind) and origin.inputs and origin not in seen:
            seen.add(origin)
            origin = origin.inputs[0].op
        return self._variables.get(origin)


def _has_ids(edge: Edge) -> bool:
    return edge.op.kind not in _PORT_WITH_IDS or edge.port in _PORT_WITH_IDS[edge.op.kind]


def _picks_rows(op: Op) -> bool:
    if not _GATHERS.fullmatch(op.kind) or len(op.inputs) < 2:
        return False
    if "batch_dims" in op.attrs and op.attrs["batch_dims"].i:
        return False
    return op.kind != "GatherV2" or (len(op.inputs) == 3 and _scalar(op.inputs[2].op) == 0)


def _scalar(op: Op) -> int | None:
    constant = Constant.of(op)
    if constant is None or constant.size != 1 or constant.dtype.kind != "int":
        return None
    return int(constant.leading[0])
