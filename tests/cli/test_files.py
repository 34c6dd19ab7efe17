"""The commands that work on model files."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, corpus_case

from varhouse import loader
from varhouse.cli import main
from varhouse.cli._assignments import parse_assignments
from varhouse.tensor import InvalidArgumentError

COMMAND = Path(sys.executable).with_name("varhouse")
KERNEL = np.arange(6, dtype=np.float32).reshape(3, 2)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run a command beside the model m.h5, and give its exit status and what it printed."""
    monkeypatch.chdir(tmp_path)
    arrays = {
        "head/kernel": KERNEL,
        "steps": np.int64(7),
        "words": np.array([b"a", b"\xff"], object),
    }
    loader.save(arrays, "m.h5")

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return stop.value.code, printed.out + printed.err

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


def test_ls_lists_variables_with_statistics(run):
    status, text = run("ls", "m.h5", "--stats")
    assert status == 0
    assert (
        " ".join(text.splitlines()[1].split()[:11])
        == "head/kernel float32 [3, 2] 24 B weight 0 5 2.5 0"
    )
    assert "3 variables, 9 values, 32 B, hdf5" in text
    first = json.loads(run("ls", "m.h5", "--stats", "--json")[1])["variables"][0]
    assert (first["name"], first["dtype"], first["shape"]) == ("head/kernel", "float32", [3, 2])
    assert sum(first["statistics"]["histogram"]["counts"]) == 6


def test_ls_shows_signatures_and_filters_by_role(run):
    status, text = run("ls", corpus_case("tfnet-lstm")[0], "--role", "weight")
    assert (status, "Adam" in text) == (0, False)
    assert "serving_default(input_1: float32[?, 5, 3]) -> dense: float32[?, 1]" in text


def test_get_prints_and_writes(run):
    assert run("get", "m.h5", "head/kernel", "--slice", "1:,0") == (0, "[2.0,4.0]\n")
    assert json.loads(run("get", "m.h5", "words", "--json")[1])["value"] == ["a", {"b64": "/w=="}]
    assert run("get", "m.h5", "head/kernel", "--indices", "2,0", "-o", "rows.npy") == (0, "")
    assert_same(np.load("rows.npy"), KERNEL[[2, 0]])


def test_get_loses_nothing_in_a_pipe_and_keeps_small_floats(run):
    halves = np.array([1.5, np.nan], ml_dtypes.bfloat16)
    loader.save({"long": np.arange(5000), "halves": halves}, "more.h5")
    assert json.loads(run("get", "more.h5", "long")[1]) == list(range(5000))
    assert json.loads(run("get", "more.h5", "halves", "--json")[1])["value"] == [1.5, "NaN"]
    assert run("get", "more.h5", "halves", "-o", "h.safetensors")[0] == 0
    assert_same(loader.open("h.safetensors")["halves"], halves)


def test_export_then_diff(run):
    np.save("kernel.npy", KERNEL + np.float32([[0], [0.5], [0]]))
    edits = "--set", "head/kernel=kernel.npy", "--set", "steps=8"
    assert run("export", "m.h5", "out", *edits) == (
        0,
        "Wrote 3 variables (32 B) to out as checkpoint\n",
    )
    status, text = run("diff", "m.h5", "out")
    assert status == 1
    assert "head/kernel  2 values in 1 of 3 rows, largest error 0.5" in text
    assert run("diff", "m.h5", "out", "--atol", 1) == (0, "Equal: 3 unchanged\n")
    found = json.loads(run("diff", "m.h5", "out", "--json")[1])
    assert [change["rows_changed"] for change in found["changed"]] == [1, 1]


def test_a_dry_run_shows_the_result(run):
    edits = "--only", "head/*", "--rename", r"^head/(\w+)=\1", "--cast", "bfloat16"
    status, text = run("export", "m.h5", "out.safetensors", *edits, "--dry-run")
    assert (status, os.listdir()) == (0, ["m.h5"])
    assert "head/kernel -> kernel  bfloat16[3, 2]" in text


def test_check_fails_with_status_1_on_any_problem(run):
    assert run("check", "m.h5") == (0, "No problems in 3 variables\n")
    loader.save({"head/kernel": np.array([np.nan]), "steps": np.int64(1)}, "bad.ckpt")
    with open("bad.ckpt.data-00000-of-00001", "r+b") as data:
        data.truncate(65)
    status, text = run("check", "bad.ckpt", "--against", "m.h5", "--json")
    kinds = [problem["kind"] for problem in json.loads(text)["problems"]]
    assert (status, kinds) == (1, ["missing", "mismatch", "mismatch", "non_finite", "damaged"])
    os.truncate("bad.ckpt.index", 60)
    status, text = run("check", "bad.ckpt")
    assert (status, "bad.ckpt.index is cut short" in text) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ls", "absent"], "absent does not exist"),
        (["ls", "x" * 300], "File name too long"),
        (["get", "m.h5", "head/kernal"], "did you mean 'head/kernel'"),
        (["get", "m.h5", "steps", "--slice", "0"], "more axes"),
        (["get", "m.h5", "words", "-o", "w.npy"], "npy has no type for string"),
        (["get", "m.h5", "steps", "-o", "m.h5"], "the model being read"),
        (["export", "m.h5", "m.h5/out"], "m.h5"),
        (["export", "m.h5", "out.npz"], "npz has no type for string"),
        (["export", "m.h5", "out", "--set", "steps=1.5"], "expected integers"),
        (["export", "m.h5", "out", "--set", "steps=absent.npy"], "absent.npy: No such file"),
        (["export", "m.h5", "out", "--set", "steps"], "expected NAME=VALUE"),
        (["export", "m.h5", "out", "--only", "tail/*"], "no variable matches"),
        (["export", "m.h5", "out", "--rename", "head"], "expected RE=SUB"),
        (["export", "m.h5", "out", "--cast", "half"], "unknown dtype"),
    ],
)
def test_an_error_is_a_sentence_and_status_2(run, arguments, message):
    status, text = run(*arguments)
    assert (status, os.listdir()) == (2, ["m.h5"])
    assert text.startswith("varhouse: ")
    assert message in text


def test_names_stay_text(run):
    name = "\x1b[2J[bold]{0}\n\u202e"
    loader.save({name: np.array(b"\x1b", object)}, "odd.h5")
    for arguments in (
        ["ls", "odd.h5"],
        ["diff", "m.h5", "odd.h5"],
        ["check", "odd.h5", "--against", "m.h5"],
        ["export", "odd.h5", "out", "--dry-run"],
        ["export", "odd.h5", "out.npz"],
    ):
        assert r"\x1b[2J[bold]{0}\n\u202e" in run(*arguments)[1]
    assert "\x1b" not in run("get", "odd.h5", name)[1]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("v=[[1, 2], [3, 4]]", [[1, 2], [3, 4]]),
        ("v = [1., -.5,]", [1, -0.5]),
        ("v=1,2", [1, 2]),
        ("v=[-inf, Infinity]", [-np.inf, np.inf]),
        ("v=True", True),
        ("v=true", True),
        ("v=1+2j", 1 + 2j),
        ("v=a=b c", "a=b c"),
    ],
)
def test_values_as_people_type_them(text, value):
    assert parse_assignments([text]) == {"v": value}


@pytest.mark.parametrize("texts", [["v=1e999"], ["v=[.1, 1e999]"], ["v=1", "v=2"]])
def test_values_that_would_be_lost_are_refused(texts):
    with pytest.raises(InvalidArgumentError, match="'v'"):
        parse_assignments(texts)


def test_ls_loads_no_library_that_it_does_not_need(tmp_path):
    loader.save({"a": np.ones(1, ml_dtypes.bfloat16)}, tmp_path / "m")
    done = subprocess.run(
        [sys.executable, "-X", "importtime", COMMAND, "ls", tmp_path / "m"],
        capture_output=True,
        text=True,
        check=True,
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in loaded
    assert not loaded & {
        "fastapi",
        "sqlalchemy",
        "h5py",
        "ml_dtypes",
        "jax",
        "tensorflow",
        "pydantic",
    }


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        ("check m", b"Checking"),
        ("get m a -o a.npy", b"Reading"),
        ("serve m --port 0", b"Importing m"),
    ],
)
def test_progress_shows_on_a_terminal(tmp_path, arguments, word):
    loader.save({"a": np.zeros(40 << 20, np.uint8)}, tmp_path / "m")
    ours, theirs = pty.openpty()
    line, env, shown = [COMMAND, *arguments.split()], os.environ | {"TERM": "xterm"}, b""
    with subprocess.Popen(line, stderr=theirs, env=env, cwd=tmp_path) as process:
        while word not in shown and select.select([ours], [], [], 30)[0]:
            shown += os.read(ours, 1 << 16)
        process.kill()
    os.close(ours)
    os.close(theirs)
    assert word in shown


def test_progress_stays_out_of_a_pipe(tmp_path):
    loader.save({"a": np.zeros(40 << 20, np.uint8)}, tmp_path / "m")
    done = subprocess.run([COMMAND, "check", tmp_path / "m"], capture_output=True, check=True)
    assert done.stderr == b""


def test_export_transposes_and_lists_what_a_layout_leaves(run):
    assert run("export", "m.h5", "out.h5", "--transpose", "*/kernel=1,0")[0] == 0
    assert_same(loader.open("out.h5")["head/kernel"], KERNEL.T)
    status, *printed = run("export", "m.h5", "out.h5", "--transpose", "head/kernel")
    assert (status, "expected GLOB=AXES" in "".join(printed)) == (2, True)
    printed = run("export", "m.h5", "out.h5", "--layout", "pytorch")[1]
    assert "Left as it is: head/kernel" in printed


def test_statistics_of_the_others_are_listed_beside_a_damaged_variable(run):
    loader.save({"bad": KERNEL, "good": KERNEL + 1}, "m.ckpt")
    data = Path("m.ckpt.data-00000-of-00001")
    data.write_bytes(b"x" + data.read_bytes()[1:])
    status, *printed = run("ls", "m.ckpt", "--stats")
    lines = "".join(printed).splitlines()
    assert (status, lines[1].split()[-1], lines[2].split()[7:9]) == (2, "damaged", ["1", "6"])
