"""Tiers, landmarks, the byte budget and time, on a clock that the tests drive."""

import json
import logging
import shutil
from datetime import timedelta
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_same
from support.releases import second_release
from support.servers import eventually
from support.stores import contents, forget, inside, short_chains, sql, table

from varhouse.storage.catalog.log import Log
from varhouse.storage.history import holds
from varhouse.storage.upkeep import cleanup, expiry, thinning
from varhouse.tensor import DataLossError, InvalidArgumentError, OutOfRangeError
from varhouse.tensor.arrays import SharedArray

MINUTE, HOUR, DAY = 60, 3600, 86_400
ROWS = 8000
SIZE = ROWS * 256


@pytest.fixture
def store(place, clock):
    return place.open(keep_revisions=2, keep_seconds=0, keep="1m:5m,1h:1d")


class Trainer:
    """Updates rows of one table, and remembers each revision's value."""

    def __init__(self, store, clock):
        self.model, self.clock, self._rewriter = store.model("m"), clock, inside(store)._rewriter
        self.model.add_version({"table": table(0, ROWS)})
        self.values, self._random = {1: table(0, ROWS)}, np.random.default_rng(0)

    def run(self, steps, every, rows=150, among=1500):
        for _ in range(steps):
            self.clock.advance(every)
            picked = self._random.choice(among, rows, replace=False)
            value = self.values[max(self.values)].copy()
            value[picked] += 1
            self.values[self.model.add("table", 1.0, indices=picked)] = value
            self._rewriter.finish()  # As it would have by the clock's next step.

    def check(self, store):
        forget(store)
        model = store.model("m")
        for revision in kept(model):
            expected = self.values[revision]
            rows = np.arange(ROWS)[::-7]
            assert_same(model.read("table", indices=rows, revision=revision), expected[rows])
            assert_same(model.read("table", revision=revision), expected)
        assert store.verify() == []


@pytest.fixture
def trainer(store, clock):
    return Trainer(store, clock)


def kept(model):
    return [line.revision for line in reversed(model.revisions(limit=1000))]


def test_by_default_it_keeps_minutes_hours_and_days_and_the_import(places, clock):
    store = places("embedded").open()
    model, start = store.model("m"), clock.now
    model.add_version({"step": np.int64(0)})
    for every, count in [(6 * HOUR, 72), (20 * MINUTE, 141), (20, 180)]:  # Twenty days.
        for _ in range(count):
            clock.advance(every)
            model.assign("step", clock.now - start)
        store.gc()

    ages = [clock.now - line.time.timestamp() for line in model.revisions(limit=1000)]
    assert ages[:100] == [20 * n for n in range(100)]
    assert ages[100:] == [
        *range(33 * MINUTE + 20, HOUR, MINUTE),
        *range(HOUR + 20 * MINUTE, 48 * HOUR, HOUR),
        *range(2 * DAY + 6 * HOUR, 15 * DAY, DAY),
        20 * DAY,
    ]
    for line in model.revisions(limit=1000):
        assert model.read("step", revision=line.revision) == line.time.timestamp() - start


def test_what_was_served_for_weeks_outlives_one_bad_minute(store, trainer, clock):
    trainer.run(3, 1)
    clock.advance(30 * DAY)
    trainer.run(10, 1)
    store.gc()

    assert kept(trainer.model) == [1, 4, 13, 14]
    assert trainer.model.revision_at(clock.time - timedelta(hours=7)).revision == 4


def test_the_revision_before_a_push_or_a_revert_is_a_landmark(store, trainer, clock):
    model = trainer.model
    trainer.run(3, 1)
    trainer.values[model.push({"table": table(1, ROWS)})] = table(1, ROWS)
    trainer.run(3, 1)
    trainer.values[model.revert(1)] = trainer.values[1]
    trainer.run(3, 1)
    clock.advance(23 * HOUR)
    store.gc()
    assert kept(model) == [1, 4, 8, 11, 12]
    trainer.check(store)

    clock.advance(2 * HOUR)
    store.gc()
    assert kept(model) == [1, 11, 12]


def test_kept_revisions_share_bases_and_cost_the_rows_that_differ(place, store, trainer):
    for _ in range(6):
        trainer.run(30, 2 * MINUTE)  # Each hour writes enough for a new base.
        store.gc()
    trainer.check(place.open())

    values = [trainer.values[revision] for revision in kept(trainer.model)]
    differing = sum((a != b).any(axis=1).sum() for a, b in pairwise(values))
    (usage,) = store.usage()
    assert len(values) == 10
    assert sum(size > SIZE for size in place.files().values()) == 2
    assert usage.present_bytes + usage.history_bytes < 2 * SIZE + 1.5 * differing * 256
    assert SIZE <= usage.present_bytes < 1.6 * SIZE


def test_pins_on_a_busy_table_share_their_bases(place, clock):
    store = place.open(keep_revisions=2, keep_seconds=0)
    trainer = Trainer(store, clock)
    for number in range(5):
        trainer.run(30, 1)
        trainer.model.set_label(f"pin{number}", revision=max(trainer.values))
        store.gc()

    assert sum(size > SIZE for size in place.files().values()) <= 2
    trainer.check(store)
    pinned = store.model("m", label="pin3")
    for row in range(40):  # Enough for it to index its layers.
        assert_same(pinned.read("table", indices=[row, 7999]), trainer.values[121][[row, 7999]])


def test_a_point_that_differs_nearly_everywhere_is_stored_whole(store, trainer):
    trainer.run(24, 5 * MINUTE, rows=1500, among=ROWS)
    store.gc()

    trainer.check(store)
    assert store.usage()[0].history_bytes < 3.5 * SIZE


def test_a_follower_that_lags_catches_up_through_merged_deltas(store, trainer):
    model = trainer.model
    trainer.run(5, 2 * MINUTE)
    listed = model.changes(0)
    trainer.run(70, 2 * MINUTE)
    store.gc()
    assert listed.revision not in kept(model)

    news, copy = model.changes(6, store=listed.store), SharedArray(trainer.values[6].copy())
    for change in news.changes:
        copy.apply(change.delta, change.info.shape)

    assert news.reset is None
    assert len(news.changes) < 10
    assert_same(copy.lease(), trainer.values[76])


def test_a_follower_starts_over_if_it_may_have_a_variable_that_left_no_trace(store, trainer):
    model = trainer.model
    model.create("brief", np.int8(1))
    listed = model.changes(0)
    model.destroy("brief")
    for _ in range(4):
        model.add("table", 1.0, indices=[0])
    store.gc()

    assert "was removed" in model.changes(listed.revision, store=listed.store).reset


def test_past_the_budget_history_thins_evenly_and_says_so(place, clock, caplog):
    size = 300 * 256
    store = place.open(keep_revisions=2, keep_seconds=0, keep="1h:2d", keep_bytes=6 * size)
    model = store.model("m")
    model.add_version({"dense": table(0)})
    for seed in range(1, 41):
        clock.advance(HOUR)
        model.assign("dense", table(seed))
        store.gc()

    ages = [41 - revision for revision in kept(model)]
    assert ages[:2] == [40, 39]
    assert len(ages) == 9
    assert all(older <= 4 * (age + 1) for older, age in pairwise(ages))
    assert store.usage()[0].history_bytes == 8 * size  # With the import, and the window's.
    assert inside(store).squeezed_at() == {"m": clock.now}
    assert "raise --keep-bytes" in caplog.text
    for revision in kept(model):
        assert_same(model.read("dense", revision=revision), table(revision - 1))


def test_a_nearly_full_disk_thins_history_too(places, clock, monkeypatch):
    store = places("embedded").open(keep_revisions=1, keep_seconds=0, keep="1h:2d")
    model = store.model("m")
    model.add_version({"dense": table(0)})
    for seed in range(1, 11):
        clock.advance(HOUR)
        model.assign("dense", table(seed))
    short = SimpleNamespace(total=1 << 40, free=(2 << 30) - 4 * 300 * 256)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: short)

    assert store.gc().files == 0  # So little would not help.
    monkeypatch.setattr(cleanup, "_SPARED_BYTES", 0)
    assert store.gc().files == 4


@pytest.mark.parametrize("holder", ["pin", "branch", "busy window"])
def test_the_budget_holds_whatever_else_builds_on_history(places, clock, holder):
    store = places("embedded").open(
        keep_revisions=8 if holder == "busy window" else 2,
        keep_seconds=0,
        keep="1m:1d",
        keep_bytes=SIZE,
    )
    trainer = Trainer(store, clock)
    trainer.model.create("brief", np.int8(1))  # It leaves a variable with no rows.
    trainer.model.destroy("brief")
    trainer.run(1, 1)
    if holder == "pin":
        trainer.model.set_label("pin", revision=4)
    elif holder == "branch":
        trainer.model.branch("b").create("own", np.int8(1))
    for _ in range(4):
        trainer.run(10, MINUTE, rows=800, among=ROWS)
        store.gc()

    (usage,) = store.usage()
    assert usage.present_bytes + usage.history_bytes < 5 * SIZE  # Unthinned, it is over 6.
    assert inside(store).squeezed_at()
    trainer.check(store)


def test_the_old_commits_of_a_branch_count_against_the_budget(places, clock):
    store = places("embedded").open(keep_bytes=0)
    model = store.model("m")
    model.add_version({"dense": table(0), "head": np.int8(0)})
    for seed in range(1, 6):
        model.assign("dense", table(seed))
        model.branch("tenant").add("head", 1)
    for _ in range(100):
        model.add("head", 1)
    clock.advance(30 * DAY)
    store.gc()

    assert [r.revision for r in model.branch("tenant").revisions(limit=999) if r.on_branch] == [11]
    assert store.usage()[0].history_bytes < 2 * table(0).nbytes


def test_landmarks_have_a_bound(store, trainer, clock, monkeypatch):
    monkeypatch.setattr(expiry, "_MOST_LANDMARKS", 5)
    for _ in range(30):
        clock.advance(1)
        trainer.model.revert(1)
    store.gc()

    assert len(kept(trainer.model)) == 1 + 5 + 2


def test_a_window_for_one_run_leaves_the_tiers(places, clock):
    store = places("embedded").open()
    trainer = Trainer(store, clock)
    trainer.run(4, HOUR)
    inside(store).clean_up(keep_revisions=1, keep_seconds=0)
    assert kept(trainer.model) == [1, 2, 3, 4, 5]

    inside(store).clean_up(keep_revisions=1, keep_seconds=0, keep="none")
    assert kept(trainer.model) == [5]


def test_an_ended_version_stays_while_any_process_reads_it(place):
    store, reader = place.open(keep_versions=0), place.open()
    for seed in range(3):
        store.model("m").add_version({"table": table(seed)})
        store.model("m").add("table", 1.0)
    near, far = store.model("m").snapshot(1), reader.model("m", version=2).snapshot()
    inside(store).end_versions("m", [1, 2], [])
    for _ in range(2):
        inside(reader).holds.note()
    store.gc()

    assert_same(near["table"], table(0))
    assert_same(far["table"], table(1) + 1)


def test_only_so_many_ended_versions_stay(place):
    store = place.open(keep_versions=1)
    for seed in range(5):
        store.model("m").add_version({"table": table(seed)})
    store.model("m").set_label("old", version=1)
    inside(store).end_versions("m", [1, 2, 3, 4], [])
    store.gc()

    assert [version.version for version in store.models()[0].versions] == [1, 4, 5]
    assert len(place.files()) == 3
    assert store.model("m").events()[0].author == "clean-up"


def test_a_snapshot_keeps_its_revision_in_every_process(place, store, trainer, clock, monkeypatch):
    trainer.run(3, 1)
    monkeypatch.setattr(holds, "_LOOK_SECONDS", 0.01)
    reader = place.open()
    near, far = trainer.model.snapshot(2), reader.model("m").snapshot(3)
    trainer.run(10, 1)
    held = "SELECT revision FROM model_revisions WHERE held_until > 0"
    eventually(lambda: (3,) in sql(store, held))
    store.gc()

    assert kept(trainer.model) == [1, 2, 3, 13, 14]
    assert_same(far["table"], trainer.values[3])
    near.close()
    reader.close()
    clock.advance(61)
    store.gc()
    assert kept(trainer.model) == [1, 13, 14]


@pytest.mark.parametrize("moment", ["ancestors", "delta_data"])
def test_a_read_survives_the_merging_of_its_chain(place, store, trainer, monkeypatch, moment):
    trainer.run(45, 2 * MINUTE, rows=20)
    real, thinned = getattr(Log, moment), []

    def interrupted(log, wanted):
        for item in real(log, wanted):
            yield item
            if not thinned:
                thinned.append(True)
                store.gc()

    reader = place.open().model("m")
    monkeypatch.setattr(Log, moment, interrupted)

    assert_same(reader.read("table", revision=30), trainer.values[30])
    assert 29 not in kept(reader)


def test_of_two_thinnings_that_race_one_gives_up(place, store, trainer, clock, monkeypatch):
    short_chains(monkeypatch, 30)
    trainer.run(100, 2 * MINUTE)
    merged, after = thinning.merged, {}

    def overtaken(*arguments):
        delta = merged(*arguments)
        monkeypatch.setattr(thinning, "merged", merged)
        other = place.open()
        inside(other).clean_up(keep="none")
        after.update(contents(other))
        return delta

    monkeypatch.setattr(thinning, "merged", overtaken)
    store.gc()

    assert contents(place.open()) == after
    trainer.check(store)


def test_a_damaged_merged_delta_is_never_served_and_stops_no_clean_up(
    place, store, trainer, clock, caplog
):
    trainer.run(70, 2 * MINUTE)
    store.gc()
    ((key,),) = sql(store, "SELECT delta_file FROM variable_log WHERE revision = 30")
    (name,) = [name for name in place.files() if name.startswith(key[:64])]
    place.replace(name, place.read(name)[:-4] + b"oops")

    cold = place.open()
    with pytest.raises(DataLossError, match="'table'"):
        cold.model("m").read("table", revision=30)
    assert len(cold.verify()) == 1
    clock.advance(2 * DAY)
    with caplog.at_level(logging.WARNING):
        cold.gc()
    assert "cannot thin the history of 'table'" in caplog.text
    assert name not in place.files()
    trainer.check(cold)


def test_a_backup_has_the_thinned_history(place, places, store, trainer):
    trainer.run(70, 2 * MINUTE)
    store.gc()
    copy = places("embedded").open()
    store.backup(copy)
    copy.gc()

    assert kept(copy.model("m")) == kept(trainer.model)
    trainer.check(copy)


def test_a_time_finds_the_newest_kept_revision_or_a_clear_error(store, trainer, clock):
    model, imported = trainer.model, clock.time
    trainer.run(2, 10)
    branch = model.branch("b")
    clock.advance(10)
    branch.add("table", 1.0, indices=[0])

    found = [model.revision_at(imported + timedelta(seconds=s)).revision for s in (0, 9, 10, 35)]
    assert found == [1, 1, 2, 3]
    assert branch.revision_at(clock.time).revision == 4
    with pytest.raises(OutOfRangeError, match="its oldest is from 2024-10-04T00:00:00"):
        model.revision_at(imported - timedelta(seconds=1))
    with pytest.raises(OutOfRangeError, match="expected a time in the past"):
        model.revision_at(clock.time + timedelta(hours=1))
    with pytest.raises(InvalidArgumentError, match="with a zone"):
        model.revision_at(imported.replace(tzinfo=None))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"keep": "1m"}, "found '1m'"),
        ({"keep": "1m:1h,"}, "found ''"),
        ({"keep": "1h:1m"}, "EVERY no longer than FOR"),
        ({"keep": "0s:1m"}, "found '0s:1m'"),
        ({"keep": "1d:2w"}, "units s, m, h and d"),
        ({"keep": "1s:30d"}, "at most 10,000 revisions"),
        ({"keep": 0}, "found '0'"),
        ({"keep_versions": False}, "found False"),
        ({"keep_seconds": "60"}, "found '60'"),
        ({"keep_bytes": -1}, "keep_bytes from 0"),
        ({"keep_versions": "some"}, "or 'all', found 'some'"),
    ],
)
def test_a_malformed_setting_is_refused(places, options, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        places("embedded").open(**options)


@pytest.mark.slow
@pytest.mark.parametrize(("window", "oldest"), [({}, 1), ({"keep_revisions": 50}, 62)])
def test_only_a_store_that_had_the_default_window_gets_the_tiers(places, clock, window, oldest):
    place = places("embedded")
    code = """
import json, numpy, sys
from varhouse.storage import Store
store = Store.open(sys.argv[1], gc_interval=None, **json.loads(sys.argv[2]))
store.model("m").add_version({"w": numpy.zeros(4)})
for _ in range(110):
    store.model("m").add("w", 1.0)
"""
    second_release.run(code, place.folder, json.dumps(window))
    clock.advance(100 * 365 * DAY)
    store = place.open()
    store.gc()

    assert kept(store.model("m"))[0] == oldest
