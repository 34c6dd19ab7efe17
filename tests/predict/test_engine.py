"""The engine against a store, with no server between them."""

import asyncio
import gc
import weakref
from contextlib import closing

import numpy as np
import pytest
from support import assert_same

from varhouse.predict._session import Session
from varhouse.predict.door import Options, Predictor
from varhouse.storage import Store
from varhouse.storage.backend import Backend
from varhouse.storage.records import Address
from varhouse.tensor import ConflictError, DType, InvalidArgumentError, UnavailableError

DTYPES = ("bool", "int8", "uint16", "uint32", "uint64", "float16", "bfloat16", "float64")
DTYPES += ("complex64", "qint8", "string")


@pytest.fixture
def backend(tmp_path):
    with closing(Backend.open(tmp_path / "store")) as backend:
        yield backend


@pytest.fixture
def predictor(backend, monkeypatch):
    monkeypatch.setattr("varhouse.predict._predictor._SWEEP_SECONDS", 3600)
    predictor = Predictor(backend, Options(max_spare_engines=2))
    yield predictor
    predictor.close()


def engine_of(predictor, model):
    head = predictor._backend.head(Address(model.name, model.version, model.label))
    return asyncio.run(predictor.engine(head))


def predict(predictor, model, signature=None, **inputs):
    engine = engine_of(predictor, model)
    entry = engine.signature(signature)
    inputs = {name: np.array(v, entry.inputs[name].dtype.numpy) for name, v in inputs.items()}
    if entry.writes:
        return engine.run_and_commit(entry, inputs)[1]
    return engine.run(entry, [inputs])[1][0]


def added(backend, path, name="m"):
    model = backend.model(Address(name))
    model.add_version(path)
    return model


def test_rows_elements_and_whole_values_arrive_in_every_dtype(backend, predictor, graph):
    model = added(backend, graph("echo", dtypes=DTYPES))
    engine = engine_of(predictor, model)
    for name in DTYPES:
        dtype = DType.of(name).numpy
        one = np.array(b"a\0" if name == "string" else 1, dtype)
        for target in ({"indices": [3, 299]}, {"slice": np.s_[7, 1]}, {"slice": np.s_[:, :]}):
            model.assign(name, one, **target)
            outputs = predict(predictor, model, name, x=[one.item()])
            assert_same(outputs["held"], model.read(name))
            assert_same(outputs["x"], one[None])
    assert engine_of(predictor, model) is engine


@pytest.mark.parametrize(("resource", "axis"), [(False, 0), (True, 0), (True, 1)])
def test_updates_reach_every_partition(backend, predictor, graph, resource, axis):
    model = added(backend, graph("partitioned", resource=resource, axis=axis))
    random = np.random.default_rng(0)
    assert not engine_of(predictor, model).signature(None).writes
    for target, shape in (
        ({}, (90, 6)),
        ({"indices": [0, 29, 30, 89]}, (4, 6)),
        ({"slice": np.s_[28:32, 3]}, (4,)),
    ):
        model.assign("table", random.random(shape, np.float32), **target)
        assert_same(predict(predictor, model, row=range(90))["rows"], model.read("table"))


def test_a_row_update_reaches_the_engine_as_rows(backend, predictor, graph, monkeypatch):
    model = added(backend, graph("balanced"))
    engine = engine_of(predictor, model)
    whole = []
    monkeypatch.setattr(Session, "assign", lambda self, values: whole.extend(values))
    monkeypatch.setattr(Session, "read", lambda self, info, *_: whole.append(info))

    model.add("a", 2.0, indices=[5])
    model.add("b", 1.0, indices=[5, 6])

    assert predict(predictor, model, row=[5, 6, 7])["sum"].tolist() == [24, 8, 0]
    assert (whole, engine_of(predictor, model)) == ([], engine)


def test_the_engine_never_writes_into_a_value_that_it_shares(backend, predictor, graph):
    model = added(backend, graph("balanced"))
    engine_of(predictor, model)
    ones = model.assign("a", np.ones((4096, 8), np.float32))
    engine_of(predictor, model)
    held = model.read("a")

    model.add("a", 1.0, indices=[0])

    assert predict(predictor, model, row=[0, 1])["a"].tolist() == [2, 1]
    assert (held == 1).all()
    assert (model.read("a", revision=ones) == 1).all()


def test_writes_are_found_inside_branches_and_loops(backend, predictor, graph):
    entries = engine_of(predictor, added(backend, graph("zoo"))).signatures
    writes = {name: sorted(entry.writes) for name, entry in entries.items() if entry.writes}
    assert writes == {"count_even": ["count"], "mark": ["count", "seen"]}


@pytest.mark.parametrize("failure", ["commit", "run"])
def test_a_failed_write_leaves_the_engine_equal_to_the_store(
    backend, predictor, graph, monkeypatch, failure
):
    model = added(backend, graph("zoo"))

    def refuse(*_, **__):
        raise UnavailableError("the catalog is down")

    if failure == "commit":
        monkeypatch.setattr(backend, "commit", refuse)
    with pytest.raises(UnavailableError if failure == "commit" else InvalidArgumentError):
        predict(predictor, model, "mark", row=[1] if failure == "commit" else [1, 99])

    state = predict(predictor, model, "state")
    assert (state["count"], state["seen"].any(), model.snapshot().revision) == (0, False, 1)


def test_a_write_that_loses_a_race_runs_again(backend, predictor, graph, monkeypatch):
    model = added(backend, graph("zoo"))
    commit = backend.commit

    def overtaken(*args, **options):
        monkeypatch.undo()
        model.add("count", 100)
        return commit(*args, **options)

    monkeypatch.setattr(backend, "commit", overtaken)

    assert predict(predictor, model, "count_even", n=4)["count"] == 102
    assert model.read("count") == 102


def test_a_write_with_a_used_key_is_refused(backend, predictor, graph):
    model = added(backend, graph("zoo"))
    engine = engine_of(predictor, model)
    call = engine.signature("count_even"), {"n": np.array(1, np.int32)}, "key"
    engine.run_and_commit(*call)

    with pytest.raises(ConflictError, match="made revision 2"):
        engine.run_and_commit(*call)
    assert model.read("count") == 1


def test_an_engine_whose_revision_expired_is_loaded_anew(backend, predictor, graph):
    model = added(backend, graph("scale"))
    old = engine_of(predictor, model)
    for factor in range(5):
        model.assign("factor", factor)
    with Store.open(backend.folder, keep_revisions=2, keep_seconds=0) as store:
        store.gc()

    with pytest.raises(UnavailableError, match="loading anew"):  # The routes try once more.
        engine_of(predictor, model)
    assert predict(predictor, model, x=[1])["y"] == 4
    assert old.stale


def test_a_model_imported_again_under_its_old_number_gets_a_new_engine(backend, predictor, graph):
    model = added(backend, graph("scale"))
    assert predict(predictor, model, x=[1])["y"] == 2
    model.delete()
    model.add_version(graph("scale", factor=5.0))
    assert predict(predictor, model, x=[1])["y"] == 5


def test_spare_and_deleted_engines_are_freed(backend, predictor, graph):
    model = added(backend, graph("scale"))
    engines = {"newest": weakref.ref(engine_of(predictor, model))}
    for label in "abcd":
        model.set_label(label, revision=model.add("factor", 1))
        engines[label] = weakref.ref(engine_of(predictor, backend.model(Address("m", label=label))))

    def alive():
        predictor.sweep()
        gc.collect()
        return [name for name, engine in engines.items() if engine()]

    assert alive() == ["newest", "c", "d"]
    model.remove_label("c")
    assert alive() == ["newest", "d"]
    assert predict(predictor, backend.model(Address("m", label="a")), x=[1])["y"] == 3
    model.delete()
    assert alive() == []
