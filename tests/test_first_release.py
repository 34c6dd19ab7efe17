"""The first release's client works against today's server, and today's against its server."""

import numpy as np
from support import first_release
from support.servers import RECOMMENDER, Server

PROGRAM = """
import sys
import numpy as np
from varhouse import loader
from varhouse.client import Client
from varhouse.runtime import Label
from varhouse.tensor import ConflictError, MismatchError, NotFoundError, diff

url, files, out = sys.argv[1:]


def refused(kind, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except kind:
        return True


with Client(url) as client:
    model = client.model("m")
    table, first = model.read("embedding"), model.snapshot()
    before = model.predict({"item": [3]})
    with model.follow() as mirror:
        with model.transaction(if_revision=1, message="step", set_label="pinned") as t:
            t.add("embedding", 1, indices=[3, 3])
            t.assign("head/bias", [0.25])
            t.create("words", np.array([b"a", b"\\xff"], object))
            t.create("gone", np.int8(1))
        mirror.wait(t.revision)
        model.assign("words", [b"b"], indices=[0])
        model.mul("embedding", 2, slice="5:7,1")
        newest = model.destroy("gone")
        followed = mirror.wait(newest)
        assert sorted(diff(followed, model.snapshot()).unchanged) == sorted(followed)
        assert "gone" not in followed and mirror.resets == 0

    row, words = model.read_many([{"name": "embedding", "indices": [3]}, "words"])
    assert (row == table[3] + 1 + 1).all() and words.tolist() == [b"b", b"\\xff"]
    assert (model.load_variable("head/bias", min_revision=newest).result() == 0.25).all()
    after = model.predict({"item": [3]}, min_revision=newest)
    assert after.revision == newest and all((after[k] != before[k]).any() for k in before)

    model.set_label("live", version=1)
    (listed,) = client.models()
    assert listed.labels == {"live": Label(1), "pinned": Label(1, 2)}
    assert [(v.state, v.revision) for v in listed.versions] == [("AVAILABLE", newest)]
    assert [r.message for r in model.revisions(before=3)] == ["step", "import"]
    assert client.model("m", label="pinned").read("gone") == 1
    assert refused(MismatchError, model.assign, "head/bias", [1, 2])
    assert refused(NotFoundError, model.read, "absent")
    assert refused(ConflictError, model.revert, 1, if_revision=1)

    model.revert(1)
    assert model.push(dict(first) | {"head/bias": np.float32([9])}) == newest + 2
    loader.save(model.snapshot(), out)
    with loader.open(out) as saved:
        assert saved["head/bias"] == 9 and saved.signatures == first.signatures
    assert model.add_version(files) == 2
    model.remove_label("live")
    client.model("m", version=2).delete()
    print("done")
"""


def test_its_client_against_todays_server(tmp_path):
    first_release.installed()
    with Server(tmp_path / "store", f"m={RECOMMENDER}", predict=True) as server:
        assert first_release.run(PROGRAM, server.url, RECOMMENDER, tmp_path / "out") == "done\n"


def test_todays_client_against_its_server(tmp_path):
    with first_release.server(tmp_path, f"m={RECOMMENDER}") as server, server.client() as client:
        model = client.model("m")
        with model.follow() as mirror:
            revision = model.add("embedding", 1, indices=[3])
            assert np.array_equal(mirror.wait(revision)["embedding"], model.read("embedding"))
        assert [line.revision for line in model.revisions()] == [2, 1]
        assert client.models()[0].versions[0].revision == 2
