"""Commits that are evaluated one after another, and appended in one transaction.

Memory changes only after that, so a failure at any step leaves the old state. Readers never wait.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import get_args

from ...base import (
    ConflictError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    some_of,
)
from ...runtime.names import check_name
from ...runtime.records import Branches
from ...tensor.variables import is_optimizers, shown_name
from ..catalog.changes import LogEntry
from ..catalog.gates import find_gate
from ..catalog.heads import head_at
from ..history.manifest import claims_after
from ..history.revision import PendingRevision, StoredRevision
from ..history.versions import Versions
from ..records import (
    MAIN,
    MERGE_MESSAGE,
    Address,
    Commit,
    Committed,
    Head,
    Merge,
    Point,
    Position,
    Rebase,
    Revert,
    Write,
)
from ..values.cache import Values
from ..values.lease import Lease
from ..values.state import State
from . import gates, lineage, publishing
from .ahead import Ahead
from .batch import Batch, revision_row
from .freezing import require_unfrozen, set_frozen
from .labels import move_branch, pin_label, require_no_branch, require_unpinned, require_writable
from .plans import Plan, become, has_kept_claims, plan_commit, plan_merge, plan_revert
from .receipts import Receipt, check_text
from .rules import Rules, check_commit, check_plan
from .stage import Staged, Stager
from .turn import Turn

_MAX_MESSAGE = 10_000
_MOST_COMMITS, _MOST_BYTES = 256, 16 << 20


class Group:
    """The commits of one turn. Each `add` sees the ones before, and if it raises it adds nothing.

    No answer holds until `write` has returned. A revert, a merge or a rebase reads the log, so it
    must be the first of its group. `on_long_chain` is told of each new state that wants a base.
    """

    def __init__(
        self,
        turn: Turn,
        lease: Lease,
        versions: Versions,
        rules: Rules,
        on_long_chain: Callable[[Values, State], None],
    ) -> None:
        self._turn, self._lease, self._versions, self._rules = turn, lease, versions, rules
        self._on_long_chain = on_long_chain
        self._heads: dict[Address, Head] = {}
        self._pending: dict[tuple[str, int], State] = {}
        self._held = 0  # The memory of the pending states.
        self._batch, self._ahead = Batch(), Ahead()
        self._last_steps: list[Callable[[], None]] = []

    @property
    def is_full(self) -> bool:
        """True at the size limit, or after a change of a label or a line, or a file write."""
        size = self._batch.size + self._held
        is_large = len(self._batch.made) >= _MOST_COMMITS or size >= _MOST_BYTES
        return is_large or bool(self._last_steps or self._lease.names)

    def add(self, address: Address, write: Write | Rebase) -> Committed:
        if isinstance(write, Rebase):
            return self._rebase(address, write)
        check_text("a message", write.message, _MAX_MESSAGE)
        receipt = Receipt.of_write(address, write, self._line_at(address))
        if receipt and (done := self._earlier_answer(receipt)):
            return done
        head, session = self._head(address), self._turn.session
        is_tenant = not isinstance(write, Merge) and write.branch_only
        require_writable(address, head, branch_only=is_tenant)
        if isinstance(write, Commit) and write.publishing:
            publishing.require_same_version(session, address, head, write.publishing.version)
        if not isinstance(write, Revert):
            require_unfrozen(session, head)
            _check_branches(write.branches)
        parent = self._parent(head)
        _check_revision(parent, write.if_revision)
        if isinstance(write, Commit):
            made = self._commit(head, parent, write)
        elif isinstance(write, Revert):
            made = self._revert(address, head, parent, write)
        else:
            made = self._merge(address, head, parent, write)
        if isinstance(write, Revert) or (isinstance(write, Commit) and write.replaces):
            landmark = {"name": head.model, "number": parent.revision, "now": self._turn.now}
            self._batch.landmarks.append(landmark)
        result = Committed(made.version, made.revision)
        if receipt:
            self._batch.receipts[receipt.stored_key] = receipt.row(result, self._turn.now)
        return result

    def look_ahead(
        self,
        address: Address,
        write: object,
        waiting: Callable[[], Sequence[tuple[Address, object]]],
    ) -> None:
        """Before `write` is added, plan it together with those `waiting`, if that saves work."""
        if self._ahead.has(write):
            return
        self._ahead.clear()
        if later := waiting():
            with suppress(NotFoundError):  # Each commit reports that itself.
                if (head := self._head(address)).line == MAIN and not head.pinned:
                    writes = [(address, write), *later]
                    self._ahead.prepare(self._turn.session, self._parent(head), address, writes)

    def _earlier_answer(self, receipt: Receipt) -> Committed | None:
        row = self._batch.receipts.get(receipt.stored_key)
        if not row and receipt.stored_key in self._ahead.unused_keys:
            return None
        return receipt.answer(row) if row else receipt.find(self._turn.session)

    def _head(self, address: Address) -> Head:
        if not (head := self._heads.get(address)):
            head = self._heads[address] = head_at(self._turn.session, address)
        return head

    def _line_at(self, address: Address) -> int | None:
        """Return the line that the address leads to now, or None if its label was removed."""
        try:
            return MAIN if address.label is None else self._head(address).line
        except NotFoundError:
            return None

    def _parent(self, head: Head) -> PendingRevision:
        """Return the newest revision of the line of `head`, counting this group's commits."""
        main = None if head.stays else self._batch.tips.get((head.born, MAIN))
        own = self._batch.tips.get((head.born, head.line)) or self._versions.open(head)
        main = main or own
        position = Position(main.position.main, head.line, own.position.own)
        return PendingRevision(own.owner, position, main.main, own.claims, self._pending)

    def _past(self, head: Head, parent: PendingRevision) -> publishing.Past:
        return publishing.Past(self._turn.session, head, parent, self._versions.open)

    def _commit(self, head: Head, parent: PendingRevision, commit: Commit) -> StoredRevision:
        label, turn, sent = commit.set_label, self._turn, commit.publishing
        if label is not None:
            check_name("label", label)
            require_no_branch(turn, label)
        if commit.precondition:
            commit.precondition(parent)
        if sent:
            publishing.require_no_policy(parent, commit.operations)
        is_other_run = commit.replaces
        if sent and sent.variables is not None:
            past, quoted = self._past(head, parent), not commit.branch_only
            if not publishing.check_first_publish(turn.session, parent, past, sent, quoted=quoted):
                is_other_run = True
        limit = self._rules.max_create_bytes
        plan = self._ahead.take(commit) or plan_commit(parent, commit.operations, limit, turn.now)
        check_commit(parent, plan)
        if sent and not sent.shrink:
            publishing.require_no_loss(parent, commit.operations, plan)
        plan |= publishing.training_steps(parent, plan, commit.state, replaces=is_other_run)
        staged = self._stage(parent, plan)
        if is_other_run and head.line == MAIN:
            self._last_steps += self._meet_branches(head, parent, staged, commit)
        made = self._append(parent, staged, commit.message, commit.author)
        if is_other_run and head.line != MAIN:
            self._last_steps.append(partial(lineage.mark_other_run, turn, head.line, made.revision))
        if label is not None:
            pin = partial(pin_label, turn, label, made.version, made.position, commit.author)
            self._last_steps.append(pin)
        return made

    def _meet_branches(
        self, head: Head, main: PendingRevision, staged: list[Staged], write: Commit | Merge
    ) -> list[Callable[[], None]]:
        """Apply the rule of lineage to another training run, and return the steps that it takes.

        A branch that is being merged claims all that is staged, so it is never among the others.
        """
        turn, changed = self._turn, [item.entry.name for item in staged]
        if write.branches == "follow":
            return []
        head = head._replace(main=main.position.main)
        found = list(lineage.followers(turn, head, changed, self._parent))
        lineage.require_decision(turn, found, write.branches)
        return [partial(lineage.stay, turn, branch.label, head, write.author) for branch in found]

    def _revert(
        self, address: Address, head: Head, parent: PendingRevision, revert: Revert
    ) -> StoredRevision:
        target = head_at(self._turn.session, address, revert.revision)
        if target.version != parent.version:
            raise OutOfRangeError(
                f"revision {revert.revision} belongs to version {target.version}, not "
                f"{parent.version}; address that version"
            )
        plan = plan_revert(parent, self._parent(target))
        if head.line != MAIN and find_gate(self._turn.session, head):
            # Claims as they were then would conflict with the gate's own merges since.
            plan = {name: step._replace(claimed_from=None) for name, step in plan.items()}
        staged = self._stage(parent, plan)
        message = revert.message or f"revert to revision {revert.revision}"
        made = self._append(parent, staged, message, revert.author)
        line = head._replace(main=made.position.main, own=made.position.own)
        self._last_steps.append(partial(gates.after_revert, self._turn, line))
        if revert.freeze:
            freeze = partial(set_frozen, self._turn, line, address.label, revert.author, True)
            self._last_steps.append(freeze)
        return made

    def _merge(
        self,
        address: Address,
        head: Head,
        branch: PendingRevision,
        merge: Merge,
        *,
        is_routine: bool = False,
    ) -> StoredRevision:
        label, turn = _branch_label(address, head, "merge"), self._turn
        lineage.require_following(head, label)
        main_head = head_at(turn.session, Address(head.model, head.version))
        require_unfrozen(turn.session, main_head)
        main = self._parent(main_head)
        if merge.if_main_revision is not None:
            _check_main(self._past(main_head, main), main, branch, merge.if_main_revision)
        plan = plan_merge(main, branch, label, force=merge.force, is_routine=is_routine)
        is_other_run = bool(lineage.other_run(turn, head))
        plan |= publishing.training_steps(main, plan, None, replaces=is_other_run)
        staged = self._stage(main, plan)
        if is_other_run:
            self._last_steps += self._meet_branches(main_head, main, staged, merge)
            self._last_steps.append(partial(lineage.mark_other_run, turn, head.line, None))
        made = self._append(main, staged, merge.message or MERGE_MESSAGE + label, merge.author)
        point = made.position.point
        given_up = [Staged(LogEntry(name, head.line, *point, "merged")) for name in branch.claims]
        rest = {
            n: claim for n, claim in self._parent(head).claims.items() if n not in branch.claims
        }
        self._record(
            StoredRevision(made.owner, Position(point, head.line, point), made.main, rest), given_up
        )
        place = Committed(made.version, made.revision)._asdict()
        self._last_steps.append(lambda: turn.add_event("merge", merge.author, label=label, **place))
        return made

    def merge_as_of(self, address: Address, earlier: Head, author: str) -> int | None:
        """Merge an `earlier` revision of a branch, and leave the branch its newest values.

        If it has committed since, it steps back for the merge and then forward again, so that every
        entry of the log means what it always does. This must be the group's only write, and the
        group is spoilt if it raises.

        Return the branch's last revision that holds nothing newer, or None if it was merged since.
        """
        head, turn = self._head(address), self._turn
        newest, passed = self._parent(head), self._parent(head._replace(own=earlier.own))
        if not has_kept_claims(newest, passed):
            return None
        if not passed.claims:
            return earlier.revision
        require_unfrozen(turn.session, head)
        merge = partial(self._merge, address, head, passed, Merge(author=author), is_routine=True)
        if head.own == earlier.own:
            return merge().revision

        # What has not changed since is left to the main line again, as after any merge.
        held = {name: claim.revision for name, claim in passed.claims.items()}
        changed = {n for n, claim in newest.claims.items() if claim.revision != held.get(n)}
        names = sorted(held.keys() & (changed | newest.tables.claimed_with(changed)))

        def step(old: PendingRevision, new: PendingRevision, message: str) -> None:
            parent = self._parent(head)
            stager = Stager(parent, turn.next, self._lease)
            staged = (stager.stage(name, become(old, new, name)) for name in names)
            self._append(parent, [item for item in staged if item], message, author)

        other_run = lineage.other_run(turn, head)
        step(newest, passed, f"step back to revision {earlier.revision}, for its merge")
        merge()
        step(passed, newest, f"go on from revision {head.revision}")
        if other_run > earlier.revision:
            self._last_steps.append(partial(lineage.mark_other_run, turn, head.line, other_run))
        return earlier.revision

    def _rebase(self, address: Address, rebase: Rebase) -> Committed:
        """Begin the branch anew on another line, so that no old number gets a second meaning.

        A second rebase finds nothing to do, so it needs no receipt.
        """
        head, turn = self._head(address), self._turn
        require_writable(address, head, branch_only=False)
        label = _branch_label(address, head, "rebase")
        default = head_at(turn.session, Address(head.model))
        if default.version == head.version and not head.stays:
            return Committed(head.version, head.revision)
        require_unfrozen(turn.session, head)
        require_unpinned(turn, label, head)
        onto = self._parent(default._replace(line=turn.number, own=Point(0, 0)))
        plan = lineage.plan_rebase(onto, self._parent(head), self._rules.max_create_bytes, turn.now)
        if default.version != head.version:
            check_commit(onto, plan)
        message = f"rebase onto revision {default.revision}"
        made = self._append(onto, self._stage(onto, plan), message, rebase.author)
        done, has_other_run = Committed(made.version, made.revision), lineage.other_run(turn, head)

        def move() -> None:
            move_branch(turn, label, head, made.version, made.position)
            gates.after_rebase(turn, head, made.position.line, default)
            if has_other_run:
                lineage.mark_other_run(turn, made.position.line, made.revision)
            turn.add_event("rebase", rebase.author, label=label, **done._asdict())

        self._last_steps.append(move)
        return done

    def _stage(self, parent: PendingRevision, plan: Plan) -> list[Staged]:
        check_plan(self._rules, parent, plan)
        stager = Stager(parent, self._turn.next, self._lease)
        return [found for name, step in plan.items() if (found := stager.stage(name, step))]

    def _append(
        self, parent: PendingRevision, staged: list[Staged], message: str, author: str | None
    ) -> StoredRevision:
        turn, line = self._turn, parent.position.line
        entries, point = [item.entry for item in staged], turn.next
        if line == MAIN:
            position, main = Position(point, MAIN, point), parent.main.after(entries)
            claims = parent.claims
        else:
            position, main = Position(parent.position.main, line, point), parent.main
            claims = claims_after(parent.claims, entries)
        made = StoredRevision(parent.owner, position, main, claims)
        names = [entry.name for entry in entries]
        row = revision_row(turn, made.version, position, parent.revision, names, message, author)
        self._record(made, staged)
        self._batch.revisions.append(row)
        turn.advance()
        return made

    def _record(self, made: StoredRevision, staged: list[Staged]) -> None:
        for item in staged:
            if item.state:
                self._held += item.state.added
                self._pending[item.entry.name, item.entry.revision] = item.state
        self._batch.add(made, staged)

    def write_with(self, last_step: Callable[[], None]) -> None:
        """Write, and take one more step in that transaction, even if there is no commit."""
        self._last_steps.append(last_step)
        if self._batch.made:
            self.write()
        else:
            with self._turn.write():
                last_step()

    def write(self) -> None:
        if not self._batch.made:
            return
        self._lease.sync()
        with self._turn.write() as session:
            self._batch.insert(session)
            self._lease.record()
            for step in self._last_steps:
                step()
        self._batch.publish(self._versions, self._on_long_chain)
        self._pending.clear()  # A parent and its graph are a cycle, which may live on for long.
        session.db.note_added(self._batch.size)


def _check_revision(parent: StoredRevision, expected: int | None) -> None:
    """Check `if_revision`. On a branch, only the branch's own commits make it stale."""
    if expected is not None and not parent.position.own.revision <= expected <= parent.revision:
        raise ConflictError(
            f"expected model {parent.model!r} at revision {expected}, found {parent.revision}; "
            "read it again, then retry"
        )


def _check_main(
    past: publishing.Past, main: StoredRevision, branch: StoredRevision, expected: int
) -> None:
    """Check a merge's `if_main_revision`."""
    if expected > main.revision:
        raise OutOfRangeError(
            f"the main line has no revision {expected}; its newest is {main.revision}"
        )
    changed = past.changed_since(expected, [n for n in branch.claims if not is_optimizers(n)])
    if names := sorted(set(map(shown_name, changed))):
        raise ConflictError(
            f"the main line has changed {some_of(names)} since revision {expected}, last in "
            f"{past.last_change(changed, expected)}. Look at that, then merge with "
            f"`if_main_revision={main.revision}`",
            [{"name": name} for name in names],
        )


def _check_branches(branches: Branches | None) -> None:
    if branches is not None and branches not in get_args(Branches):
        raise InvalidArgumentError(f'expected branches="follow" or "stay", found {branches!r}')


def _branch_label(address: Address, head: Head, verb: str) -> str:
    label = address.label
    if label is None or head.line == MAIN:
        found = "no label" if label is None else f"the label {label!r}, which is none"
        raise FailedPreconditionError(f"expected a branch to {verb}, found {found}; address one")
    return label
