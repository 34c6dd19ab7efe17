"""The image's own install, start and health commands, as a user who is not root."""

import shutil
import subprocess
import sysconfig
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import tritonclient.grpc as triton
import trustme
from support import missing
from support.backends import free_port, minio, places, postgres  # noqa: F401
from support.image import UID, Image, context, instructions
from support.servers import RECOMMENDER, eventually

from varhouse.app import Settings
from varhouse.app.service.access import Access, Caller
from varhouse.client import Client
from varhouse.tensor import UnauthenticatedError, UnimplementedError


@pytest.fixture(scope="module")
def built():
    if subprocess.run("/usr/bin/python3 -c 'import ensurepip, tomllib'", shell=True).returncode:
        missing("a system Python of 3.11 or later with venv", "install python3-venv")
    with tempfile.TemporaryDirectory() as folder:  # Another user cannot enter pytest's own.
        image = Image(Path(folder))
        image.build("variables")
        yield image


@pytest.fixture
def image(built):
    """With an empty volume, and the example mounted as `ranker`."""
    shutil.copytree(RECOMMENDER, built.root / "models" / "ranker", dirs_exist_ok=True)
    for path in (built.root / "data").iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return built


@contextmanager
def container(image, *arguments, **env):
    """The port, once the health check passes. SIGTERM must then stop it cleanly."""
    port, health = free_port(), image.command("HEALTHCHECK")
    env |= {"MODEL_NAME": "ranker", "VARHOUSE_HOST": "127.0.0.1", "VARHOUSE_PORT": str(port)}
    assert image.run(health, env).returncode == 1
    with subprocess.Popen([*image.command("ENTRYPOINT"), *arguments], **image.options(env)) as main:
        try:
            eventually(lambda: main.poll() is not None or image.run(health, env).returncode == 0)
            assert main.poll() is None
            assert Path(f"/proc/{main.pid}").stat().st_uid == UID != 0
            yield port
            main.terminate()
            assert main.wait(60) == 0
        finally:
            main.kill()


@pytest.mark.parametrize("target", ["variables", "predict"])
def test_it_ends_as_a_numbered_user_who_is_not_root(target):
    steps = instructions(target)
    assert dict(steps)["USER"] == "${UID}:${UID}"
    assert {text for keyword, text in steps if keyword == "ARG"} == {"UID=10001"}


def test_it_is_built_from_the_package_alone():
    tops = {path.parts[0] for path in context()}
    assert "storage" in tops
    assert not tops & {".git", ".venv", "examples", "tests", "varhouse-data"}
    assert not any("__pycache__" in path.parts for path in context())


def test_on_its_own_address_it_allows_only_predictions_without_a_token(built, monkeypatch):
    for name, value in built.env.items():
        monkeypatch.setenv(name, value)
    settings = Settings()

    assert (settings.host, str(settings.port)) == ("0.0.0.0", dict(built.steps)["EXPOSE"])
    assert str(settings.store) == dict(built.steps)["VOLUME"]
    assert Access(settings).identify(Caller(None, is_local=True)).role == "predict"


def test_variables_are_served_and_kept_in_the_volume(image):
    with container(image, VARHOUSE_WRITE_TOKEN="secret") as port:
        url = f"http://127.0.0.1:{port}"
        assert Client(url, "secret").model("ranker").assign("head/bias", [0.5]) == 2
        with pytest.raises(UnauthenticatedError):
            Client(url).model("ranker").read("head/bias")
        with pytest.raises(UnimplementedError, match=r"\[predict\]"):
            Client(url).model("ranker").predict({"item": [3]})

    authority, pem = trustme.CA(), image.root / "tmp" / "server.pem"
    pem.write_bytes(authority.issue_cert("localhost").private_key_and_cert_chain_pem.bytes())
    tls = {"VARHOUSE_TLS_CERT": str(pem), "VARHOUSE_TLS_KEY": str(pem)}
    with container(image, "--anonymous=read", **tls) as port, authority.cert_pem.tempfile() as ca:
        assert (
            Client(f"https://localhost:{port}", ca_file=ca).model("ranker").read("head/bias") == 0.5
        )


def test_a_replica_is_set_up_by_variables_alone(image, request):
    """The same variables as the compose file and the Kubernetes secret hold."""
    place = request.getfixturevalue("places")("shared")
    request.getfixturevalue("postgres").admit(UID)
    config = request.getfixturevalue("minio").config
    env = {
        "VARHOUSE_CATALOG": place.options["catalog"],
        "VARHOUSE_OBJECTS": place.options["objects"].partition("?")[0],
        "AWS_ENDPOINT_URL": config["endpoint"],
        "AWS_REGION": config["region"],
        "AWS_ACCESS_KEY_ID": config["access_key_id"],
        "AWS_SECRET_ACCESS_KEY": config["secret_access_key"],
    }
    with container(image, **env) as port:
        Client(f"http://127.0.0.1:{port}").model("ranker").assign("head/bias", [0.5])

    assert place.open().model("ranker").read("head/bias") == 0.5
    assert place.files()
    assert place.open().verify() == []


def test_the_second_target_predicts(image):
    """It comes last, because it builds on the first target in place."""
    # pip finds TensorFlow in the tests' environment, which saves installing gigabytes again.
    (packages,) = image.root.glob("opt/varhouse/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("platlib"))
    image.build("predict")

    assert image.env["VARHOUSE_GRPC_PORT"] == "8500"
    grpc_port = str(free_port())

    with container(image, VARHOUSE_WRITE_TOKEN="secret", VARHOUSE_GRPC_PORT=grpc_port) as port:
        url = f"http://127.0.0.1:{port}"
        Client(url, "secret").model("ranker").assign("head/bias", [-100.0])
        with triton.InferenceServerClient(f"127.0.0.1:{grpc_port}") as client:
            assert client.is_model_ready("ranker")
        assert Client(url).model("ranker").predict({"item": [3]})["score"] < 1e-9
