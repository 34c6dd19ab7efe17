"""A PostgreSQL that goes back in time, freezes, or is of the wrong kind."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from support import assert_same, program
from support.backends import Postgres, Shared, free_port, running
from support.servers import eventually
from support.stores import inside, sql, table

from varhouse.storage import Store
from varhouse.storage.catalog import postgres as driver
from varhouse.storage.records import Address
from varhouse.tensor import FailedPreconditionError, UnavailableError


@pytest.fixture(scope="module")
def database():
    """These tests harm it, so it is not the one that others share."""
    yield from running(Postgres)


@pytest.fixture
def own(database, minio, tmp_path):
    place = Shared(tmp_path, database, minio)
    yield place
    place.close()


def test_after_a_failover_numbers_that_are_used_again_mean_the_new_values(database, own):
    writer, reader = own.open(), own.open()
    model = writer.model("m")
    model.add_version({"t": np.zeros((4096, 16), np.float32)})
    model.add("t", 1.0, indices=[0])

    def tag():
        return inside(reader).source(inside(reader).head(Address("m"), 3)).tag_of("t")

    with reader.model("m").follow() as mirror:
        with database.lagging():
            for _ in range(2):
                model.add("t", 100.0, indices=[0])
            assert mirror.wait(4)["t"][0, 0] == 201
            lost_tag, lost_history = tag(), model.changes(4).store
        assert model.assign("t", 7.0, indices=[0]) == 3
        assert model.add("t", 1.0, indices=[0]) == 4
        assert model.add("t", 1.0, indices=[1]) == 5

        for store in (writer, reader, own.open()):
            assert store.model("m").read("t", indices=[0, 1])[:, 0].tolist() == [8, 1]
            assert store.model("m").read("t", revision=3)[0, 0] == 7
        assert_same(mirror.wait(5)["t"], model.read("t"))
    assert tag() != lost_tag
    assert "lost in a restore" in model.changes(4, store=lost_history).reset


def test_a_frozen_database_is_unavailable_to_all_who_wait(database, own, monkeypatch):
    monkeypatch.setattr(driver._Connection, "patience", 0.5)
    monkeypatch.setitem(driver._TIMEOUTS, "connect_timeout", 2)
    model = own.open().model("m")
    model.add_version({"t": table(0)})
    held = model.snapshot()
    held.read("t")

    with database.frozen(), ThreadPoolExecutor(20) as pool:
        calls = [pool.submit(model.read, "t") for _ in range(10)]
        calls += [pool.submit(model.add, "t", 1.0) for _ in range(10)]
        assert all(isinstance(call.exception(40), UnavailableError) for call in calls)
        assert_same(held.read("t"), table(0))

    assert model.add("t", 1.0) == 2


def test_a_frozen_replica_loses_its_lock_and_its_commit(own, monkeypatch):
    monkeypatch.setattr(driver, "_FROZEN_SECONDS", 0.5)
    model = own.open().model("m")
    model.add_version({"n": np.int32(0)})
    code = f"""
import os, signal
from varhouse.storage.backend import Backend
from varhouse.storage.records import Address, Commit
from varhouse.tensor import Operation
backend = Backend.open({str(own.path())!r}, **{own.options!r})
freeze = lambda _: os.kill(os.getpid(), signal.SIGSTOP)
write = Commit([Operation("add", "n", 100)], precondition=freeze)
print(type(backend.commit(Address("m"), write).exception()).__name__)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as frozen:
        os.waitpid(frozen.pid, os.WUNTRACED)
        try:
            assert model.add("n", 1) == 2
        finally:
            frozen.send_signal(signal.SIGCONT)
        assert frozen.communicate(timeout=60)[0] == b"UnavailableError\n"

    assert model.read("n") == 1


def test_a_database_that_is_not_utf_8_is_refused(database, own, tmp_path):
    database.execute("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")

    with pytest.raises(FailedPreconditionError, match="UTF8, found LATIN1"):
        Store.open(tmp_path / "s", catalog=database.url("latin"), objects=own.options["objects"])


@contextmanager
def pool_of(database, name, mode):
    port, config = free_port(), database.folder / f"{mode}.ini"
    config.write_text(
        f"[databases]\npooled = host={database.folder} dbname={name} user=postgres\n[pgbouncer]\n"
        f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
        f"pool_mode = {mode}\n"
    )
    bouncer = shutil.which("pgbouncer", path="/usr/sbin") or program("pgbouncer", "install it")
    with subprocess.Popen([bouncer, config], user=database.user, stderr=subprocess.PIPE) as pool:
        try:
            eventually(lambda: b"listening on" in pool.stderr.readline())
            yield f"postgresql://postgres@127.0.0.1:{port}/pooled"
        finally:
            pool.kill()


def test_a_pool_must_be_in_session_mode(database, own):
    ((name,),) = sql(own.open(), "SELECT current_database()")

    with pool_of(database, name, "session") as url, own.open(catalog=url) as store:
        assert store.model("m").add_version({"n": np.int32(0)}) == 1
    with (
        pool_of(database, name, "transaction") as url,
        pytest.raises(FailedPreconditionError, match="pool_mode to session"),
    ):
        own.open(catalog=url)
