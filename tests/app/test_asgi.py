"""The app as others run it: with their middleware, on their server, and inside their app."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager

import numpy as np
import pytest
from fastapi import FastAPI, HTTPException
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from support.servers import RECOMMENDER, InProcess, settings_for

from varhouse.app import create_app
from varhouse.client import Client

READ = "/v1/models/m/variables/head/bias"


@pytest.fixture
def app(tmp_path):
    return create_app(settings_for(tmp_path, f"m={RECOMMENDER}"))


def deny(app):
    async def denying(scope, receive, send):
        answer = PlainTextResponse("no", 418) if scope["type"] == "http" else app
        await answer(scope, receive, send)

    return denying


def as_tracers_do(app):
    build = app.build_middleware_stack

    def traced():
        stack = build()
        stack.app = deny(stack.app)  # They reach inside the outermost layer.
        return stack

    app.build_middleware_stack = traced


@pytest.mark.parametrize(
    "add",
    [
        lambda app: app.add_middleware(deny),
        lambda app: setattr(app, "middleware_stack", deny(app.build_middleware_stack())),
        lambda app: app.routes.insert(0, Route("/{rest:path}", PlainTextResponse("no", 418))),
        as_tracers_do,
    ],
    ids=["middleware", "wrapped", "route", "traced"],
)
def test_what_a_user_adds_sees_every_request(app, add):
    add(app)
    with InProcess(app, ready=False) as server:
        for path in (READ, "/docs", "/healthz", "/absent"):
            assert server.request("GET", path).status == 418


def test_all_works_the_same_behind_middleware(app):
    seen = []

    @app.middleware("http")
    async def note(request, call_next):
        response = await call_next(request)
        seen.append(response.status_code)
        return response

    @app.get("/mine")
    def mine():
        raise HTTPException(402, "pay")

    with InProcess(app) as server, server.client() as client:
        model, large = client.model("m"), np.arange(1 << 20)
        with model.follow() as mirror:
            revision = model.create("large", large)
            assert (mirror.wait(revision)["large"] == large).all()
        assert server.request("GET", READ, headers={"Origin": "null"}).status == 403
        assert server.request("GET", "/mine").json() == {"detail": "pay"}
    assert {200, 402, 403} <= set(seen)


async def status_of(app, path, **connection):
    """Sends a GET straight to the app, over a connection as `connection` describes it."""
    sent = []

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "GET", "path": path, "query_string": b"", "headers": []}
    async with app.router.lifespan_context(app):
        await app(scope | connection, asyncio.Event().wait, send)
    return sent[0]["status"]


@pytest.mark.parametrize(
    ("client", "server", "anonymous", "status"),
    [
        ("127.0.0.1", "127.0.0.1", None, 200),
        ("::1", "::1", None, 200),
        ("::ffff:127.0.0.1", "::ffff:127.0.0.1", None, 200),
        ("testclient", "localhost", None, 200),
        ("192.0.2.7", "192.0.2.1", None, 401),
        ("192.0.2.7", "127.0.0.1", None, 401),
        ("127.0.0.1", "192.0.2.1", None, 401),  # A forged X-Forwarded-For.
        (None, "/run/app.sock", None, 401),
        ("192.0.2.7", "192.0.2.1", "read", 200),
    ],
)
def test_the_open_default_needs_a_loopback_connection(tmp_path, client, server, anonymous, status):
    app = create_app(settings_for(tmp_path, anonymous=anonymous))
    connection = {"client": client and (client, 5000), "server": (server, 80)}
    assert asyncio.run(status_of(app, "/v1/models", **connection)) == status


@pytest.mark.parametrize("has_middleware", [False, True])
def test_mounted_in_another_app(app, has_middleware):
    @asynccontextmanager
    async def lifespan(_):
        async with app.router.lifespan_context(app):
            yield

    if has_middleware:
        app.add_middleware(lambda app: app)
    outer = FastAPI(lifespan=lifespan)
    outer.mount("/house", app)
    with InProcess(outer, ready=False) as server, Client(f"{server.url}/house") as client:
        assert client.model("m").assign("head/bias", [2]) == 2
        assert server.request("GET", "/house/openapi.json").json()["servers"] == [{"url": "/house"}]
        assert server.request("GET", "/house/docs").status == 200
        assert "Malformed" in server.request("POST", "/house/v1/models/m:eat").json()["error"]
        assert server.request("POST", f"/house{READ}").headers["Allow"] == "GET, HEAD, PUT"


MOUNTED = """
import socket, sys, uvicorn
from fastapi import FastAPI
from varhouse.app import Settings, create_app

outer = FastAPI()
outer.mount("/house", create_app(Settings(store=sys.argv[1])))
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
try:
    uvicorn.Server(uvicorn.Config(outer, log_level="warning")).run([listener])
except KeyboardInterrupt:
    pass
"""


def test_mounted_with_no_lifespan_it_starts_when_asked_and_ends_with_the_process(tmp_path):
    line = [sys.executable, "-c", MOUNTED, tmp_path]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            with Client(f"http://127.0.0.1:{int(process.stdout.readline())}/house") as client:
                assert client.model("m").add_version({"w": np.ones(2)}) == 1
            process.send_signal(2)
            assert (process.wait(30), process.stderr.read()) == (0, b"")
        finally:
            process.kill()
