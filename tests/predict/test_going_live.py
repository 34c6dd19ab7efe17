"""A version takes traffic only once it is loaded, and never ends a model's predictions."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.servers import RECOMMENDER, InProcess, eventually

from varhouse.predict.door import Predictor
from varhouse.storage import Store
from varhouse.tensor import DeadlineExceededError, FailedPreconditionError


class Loads:
    """Stands between the service and TensorFlow: records loads, and can hold them up."""

    def __init__(self):
        self.begun, self.may_end = [], threading.Event()

    def __call__(self, head):
        self.begun.append((head.model, head.version))
        assert self.may_end.wait(30)


@pytest.fixture
def loads(monkeypatch):
    monkeypatch.setattr(Predictor, "prepare", Loads())
    yield Predictor.prepare
    Predictor.prepare.may_end.set()


def test_an_upload_takes_traffic_and_answers_once_it_is_loaded(tmp_path, loads):
    with (
        InProcess.serving(tmp_path, preload=True) as server,
        InProcess.serving(tmp_path, preload=True),
        server.client() as client,
        ThreadPoolExecutor() as pool,
    ):
        model = client.model("m")
        model.add_version({"w": np.ones(2)})
        uploading = pool.submit(model.add_version, RECOMMENDER / "1")
        eventually(lambda: loads.begun.count(("m", 2)) == 3)  # The request and both servers.
        assert (model.snapshot().version, uploading.done()) == (1, False)
        assert client.models()[0].versions[1].state == "LOADING"
        loads.may_end.set()
        assert uploading.result() == model.snapshot().version == 2


def test_a_new_replica_is_ready_once_what_it_serves_is_loaded(tmp_path, loads):
    with Store.open(tmp_path) as store:
        model = store.model("m")
        for source in [RECOMMENDER / "1"] * 3 + [{"w": np.ones(2)}]:
            model.add_version(source)
        model.set_label("old", version=1)
    server = InProcess.serving(tmp_path, preload=True)
    server.ready = False
    with server:
        eventually(lambda: loads.begun)
        assert "being loaded" in server.request("GET", "/readyz").json()["error"]
        loads.may_end.set()
        eventually(lambda: server.request("GET", "/readyz").status == 200)
    assert loads.begun == [("m", 1), ("m", 3)]


def test_weights_alone_take_reads_and_writes_while_predictions_stay(server, upload, graph):
    model = upload(graph("scale", factor=2.0))
    model.add_version({"factor": np.float32(7)})
    weights_written = model.add("factor", 1)
    assert model.read("factor") == 8
    answer = model.predict({"x": [1]})
    assert (answer.version, answer["y"].tolist()) == (1, [2])
    assert server.request("GET", f"/v2/models/{model.name}/ready").status == 200
    with pytest.raises(DeadlineExceededError):
        model.predict({"x": [1]}, min_revision=weights_written, timeout=0.05)

    with server.client() as client:
        revision = client.model(model.name, version=1).assign("factor", 3)
    assert model.predict({"x": [1]}, min_revision=revision)["y"].tolist() == [3]


def test_a_graph_that_cannot_run_does_not_take_over_from_one_that_can(upload, graph):
    model = upload(graph("scale", factor=2.0))
    with pytest.raises(FailedPreconditionError, match=r"ReadFile.*refused.*version 1 serves on"):
        model.add_version(graph("reads_file"))
    assert model.predict({"x": [1]})["y"].tolist() == [2]
    assert model.add_version(graph("scale", factor=5.0)) == 2
