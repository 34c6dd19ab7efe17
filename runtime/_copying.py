"""Copy a mirror's state into a Keras or PyTorch model."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from ..loader.live import network_source
from ..loader.live.source import LiveSource
from ..tensor import InvalidArgumentError, MismatchError, Source
from ..tensor.choice import Choice
from ..tensor.pairing import Pairing, pair
from ..tensor.tables.layout import Entries
from ._push import checked_match


class Copier:
    """Remembers, for each network that lives, how it pairs and what it has been given.

    It belongs to a Mirror. Each network is served on the thread that runs it.
    """

    def __init__(self, snapshot: Callable[[int], Source]) -> None:
        self._snapshot = snapshot
        self._copies = WeakKeyDictionary[Any, tuple[object, "_Copy"]]()

    def copy(self, state: Source, resets: int, net: Any, choice: Choice) -> None:
        """After the mirror's `resets` grow, a revision's number may mean other values."""
        live = network_source(net)
        if live is None:
            raise InvalidArgumentError(
                f"expected a Keras or PyTorch model, found {type(net).__name__}; "
                "for plain arrays, use `mirror.wait()`"
            )
        specs = [(info.name, info.spec) for info in live.variables.values()]
        outline = (specs, list(live.tables), list(state), resets, choice)
        paired_for, copy = self._copies.get(net, (None, None))
        if copy is None or paired_for != outline:
            with self._snapshot(state.revision) as whole:
                copy = _Copy(live, whole, state, choice)
            self._copies[net] = outline, copy
        copy.update(state, live)


class _Copy:
    """The pairs of one network and one version, and the revision at which each was copied."""

    def __init__(self, net: LiveSource, whole: Source, state: Source, choice: Choice) -> None:
        """`whole` is the revision of which the mirror's `state` may be only a part."""
        pairing = pair(net, whole, choice)
        is_part = len(state) < len(whole)
        if is_part:
            _narrow(pairing, state)
        match = checked_match(net, whole, pairing, choice)
        match.warn_of_doubts()
        self._variables = {found.name: wanted.name for found, wanted in reversed(match.variables)}
        self._tables = {
            new.table.name: old.table
            for new, old in match.tables.pairs
            # A vocabulary means nothing without the rows that it points at.
            if not is_part or any(name in state for name in old.table.indexes)
        }
        self._copied_at: dict[str, int] = {}

    def update(self, state: Source, net: LiveSource) -> None:
        """Write what changed since the last call, once all of it is known to fit."""
        variables = {name: state.changed_at(origin) for name, origin in self._variables.items()}
        tables = {
            name: max((state.changed_at(n) for n in table.stored_names if n in state), default=0)
            for name, table in self._tables.items()
        }
        changed_at = variables | tables
        stale = {name for name, at in changed_at.items() if at != self._copied_at.get(name)}
        self._refuse_misfits(state, net)
        entries = {
            name: state.read_table(self._tables[name].name) for name in stale & tables.keys()
        }
        net.write_tables({name: Entries(*read) for name, read in entries.items()})
        for name in stale & variables.keys():
            net.write(name, state[self._variables[name]])
        self._copied_at = changed_at

    def _refuse_misfits(self, state: Source, net: LiveSource) -> None:
        problems: list[tuple[str, str]] = []
        for name, origin in self._variables.items():
            held, given = net.variables[name], state.variables[origin]
            if held.spec != given.spec:
                problem = f"the network has {held.spec}, and the model {given.spec}"
                problems.append((name, f"{problem}; build the network anew to match"))
        if problems:
            raise MismatchError.of(problems)


def _narrow(pairing: Pairing, state: Source) -> None:
    """What the mirror does not follow need not pair, on either side."""
    pairing.pairs = [(found, wanted) for found, wanted in pairing.pairs if wanted.name in state]
    pairing.only_first = []
    pairing.only_second = [info for info in pairing.only_second if info.name in state]
    paired = {found.name for found, _ in pairing.pairs}
    pairing.by_position = [name for name in pairing.by_position if name in paired]
    for name, candidates in list(pairing.ambiguous.items()):
        if not any(candidate in state for candidate in candidates):
            del pairing.ambiguous[name]
