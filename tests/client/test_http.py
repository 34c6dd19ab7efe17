"""The client's HTTP, against answers as proxies and broken servers give them."""

import os
import socket
import threading
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from support.servers import RECOMMENDER, Server

from varhouse.client import Client
from varhouse.tensor import InvalidArgumentError, TooLargeError, UnavailableError, VarhouseError

OK = b"HTTP/1.1 200 OK\r\n"
TENSOR = OK + b"Varhouse-Dtype: uint8\r\nVarhouse-Shape: 3\r\n"
WHOLE = TENSOR + b"Content-Length: 3\r\n\r\n\1\2\3"


@contextmanager
def answering(*answers, retries=0):
    """A model whose server gives each connection the next answer, byte by byte, and closes it."""
    requests = []

    def serve():
        with suppress(OSError):
            for answer in answers:
                with listener.accept()[0] as connection:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    requests.append(connection.recv(1 << 16))
                    for byte in answer:
                        connection.sendall(bytes([byte]))
                    time.sleep(0.05)  # Closing with a body unread would drop what is still unsent.

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/behind/a proxy/"
        with Client(url, retries=retries, timeout=10) as client:
            yield client.model("m"), requests


@pytest.mark.parametrize(
    "answer",
    [
        WHOLE,
        b"HTTP/1.1 103 Early Hints\r\n\r\n" + WHOLE,
        TENSOR + b"Transfer-Encoding: chunked\r\n\r\n2\r\n\1\2\r\n1\r\n\3\r\n0\r\n\r\n",
        TENSOR + b"Connection: close\r\n\r\n\1\2\3",
    ],
)
def test_a_body_may_be_delimited_in_any_way(answer):
    with answering(answer) as (model, requests):
        assert model.read("a/w:0").tolist() == [1, 2, 3]
    assert requests[0].startswith(b"GET /behind/a%20proxy/v1/models/m/variables/a/w:0?")


@pytest.mark.parametrize(
    "answer",
    [
        b"",
        OK,
        WHOLE[:-1],
        TENSOR + b"Transfer-Encoding: chunked\r\n\r\n3\r\n\1\2\3\r\n",
        b"SSH-2.0-OpenSSH\r\n",
        b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n",
    ],
)
def test_a_broken_answer_is_an_error(answer):
    with answering(answer) as (model, _), pytest.raises(UnavailableError):
        model.read("w")


def test_a_read_is_tried_again_and_a_prediction_is_not():
    busy = b"HTTP/1.1 503 Busy\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
    with answering(busy, b"", WHOLE, retries=2) as (model, _):
        assert model.read("w").tolist() == [1, 2, 3]
    with answering(b"", WHOLE, retries=2) as (model, requests):
        with pytest.raises(UnavailableError, match="may have been applied"):
            model.predict({"x": [1]})
        assert len(requests) == 1


def test_a_refusal_that_cuts_a_large_body_short_is_reported():
    text = b'{"error": "too large", "code": "RESOURCE_EXHAUSTED", "details": []}'
    answer = b"HTTP/1.1 413 No\r\nContent-Length: %d\r\n\r\n%b" % (len(text), text)
    with answering(answer) as (model, _), pytest.raises(TooLargeError, match="too large"):
        model.assign("w", np.zeros(4 << 20))


@pytest.mark.parametrize("url", ["127.0.0.1:1", "ftp://host:1", "http://", "http://u:p@host", ""])
def test_what_is_no_servers_url_is_refused(url):
    with pytest.raises(InvalidArgumentError, match="expected a server's URL"):
        Client(url)


def test_connections_are_reused_but_not_after_a_restart_or_a_fork(tmp_path, monkeypatch):
    made, connect = [], socket.create_connection
    with Server(tmp_path, f"m={RECOMMENDER}") as server, server.client(retries=0) as client:
        monkeypatch.setattr(socket, "create_connection", lambda *a: made.append(a) or connect(*a))
        model = client.model("m")
        model.read("embedding")
        with pytest.raises(VarhouseError):
            model.read("absent")
        model.assign("head/bias", [1])
        assert len(made) == 1

        server.kill()
        server.start()
        assert (model.read("head/bias"), len(made)) == (1, 2)

        monkeypatch.setattr(os, "getpid", lambda: -1)
        assert (model.read("head/bias"), len(made)) == (1, 3)
