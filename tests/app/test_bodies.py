"""A small body means the same whether it comes with its head or after it."""

import gzip
import http.client
import json
import socket
import time

import numpy as np
import pytest
from support.servers import Server

HEAD = b"PUT /v1/models/m/variables/w HTTP/1.1\r\nHost: localhost\r\n"
LIMIT = 1024


def sized(body, fields=b""):
    return HEAD + fields + b"Content-Length: %d\r\n\r\n" % len(body), body


def chunked(body):
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (body[:5], body[5:], b""))
    return HEAD + b"Transfer-Encoding: chunked\r\n\r\n", chunks


FORMS = {
    "sized": sized,
    "chunked": chunked,
    "gzip": lambda body: sized(gzip.compress(body), b"Content-Encoding: gzip\r\n"),
    "expecting": lambda body: sized(body, b"Expect: 100-continue\r\n"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("bodies") / "store", "--max-json-bytes", LIMIT) as server:
        with server.client() as client:
            client.model("m").add_version({"w": np.zeros(2, np.int32)})
        yield server


def assignment(value, size=0):
    return json.dumps({"value": value}).encode().rjust(size)


def stored(server):
    return server.request("GET", "/v1/models/m/variables/w").json()["value"]


def answer_to(server, *pieces):
    with socket.create_connection(("127.0.0.1", server.port), 30) as connection:
        for piece in pieces:
            connection.sendall(piece)
            time.sleep(0.03)
        with http.client.HTTPResponse(connection) as answer:
            answer.begin()
            return answer.status, answer.read().decode()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("at_once", [True, False])
def test_a_body_is_read_whole_and_up_to_the_limit(server, form, at_once):
    def send(body):
        head, rest = FORMS[form](body)
        pieces = [head + rest] if at_once else [head + rest[:9], rest[9:]]
        return answer_to(server, *pieces)

    value = [number + 1 for number in stored(server)]
    assert send(assignment(value, LIMIT))[0] == 200
    status, text = send(assignment([-1, -1], LIMIT + 1))
    assert (status, "max_json_bytes" in text) == (413, True)
    assert stored(server) == value


def test_a_whole_request_does_not_vouch_for_the_one_behind_it(server):
    whole, partial = (b"".join(sized(assignment([n, n]))) for n in (70, 80))
    with socket.create_connection(("127.0.0.1", server.port), 30) as connection:
        for piece, expected in ((whole + partial[:-4], [70, 70]), (partial[-4:], [80, 80])):
            connection.sendall(piece)
            with http.client.HTTPResponse(connection) as answer:
                answer.begin()
                assert answer.status == 200, answer.read()
                answer.read()
            assert stored(server) == expected
