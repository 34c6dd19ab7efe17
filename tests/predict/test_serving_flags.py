"""A server started the way TensorFlow Serving is: its flags, config files and watched folders."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.servers import Server, command, eventually

from varhouse.app import Settings
from varhouse.predict.door import new_message

CONFIG = """\
# Saved on Windows.
model_config_list {{
  config {{
    name: 'scale'
    base_path: '{root}/scale/'
    model_platform: "tensorflow"
    model_version_policy {{ {policy} }}
    {labels}
  }},
  config: {{ name: "zoo", base_path: "{root}/zoo", model_platform: "tensorflow" }}
  config {{ name: "rolling" base_path: "{root}/rolling" model_type: TENSORFLOW }}
  config {{ name: "warm" base_path: "{root}/warm" model_platform: "tensorflow" }}
}}
"""
BATCHING = """\
max_batch_size { value: 4 }
batch_timeout_micros { value: 300000 }
allowed_batch_sizes: 2
allowed_batch_sizes: 4
pad_variable_length_inputs: true
"""


def configure(root, policy, labels="", newline="\r\n"):
    text = CONFIG.format(root=root, policy=policy, labels=labels)
    (root / "next").write_text(text, "utf-8-sig", newline=newline)
    (root / "next").replace(root / "models.config")


@pytest.fixture(scope="module")
def root(tmp_path_factory, graph):
    root = tmp_path_factory.mktemp("models")
    for version in (1, 2, 3):
        shutil.copytree(graph("scale", factor=float(version)), root / "scale" / f"{version:08}")
    shutil.copytree(graph("zoo"), root / "zoo" / "1")
    for name in ("rolling", "warm"):
        shutil.copytree(graph("scale", factor=1.0), root / name / "1")
    configure(root, "specific { versions: [1, 2] }", 'version_labels { key: "stable" value: 1 }')
    (root / "batching.config").write_text(BATCHING)
    return root


@pytest.fixture(scope="module")
def server(root):
    flags = [
        "--rest_api_port=0",
        f"--model_config_file={root}/models.config",
        "--model_config_file_poll_wait_seconds=0.05",
        "--file_system_poll_wait_seconds",
        "0.05",
        "--enable_batching=true",
        f"--batching_parameters_file={root}/batching.config",
        "--rest_api_timeout_in_ms=3000",
        "--allow_version_labels_for_unavailable_models",
        "--num_load_threads=4",
    ]
    with Server(root / "store", *flags, predict=True) as server:
        yield server


def ask(server, path, rows=(1.0,) * 4, **fields):
    return server.request("POST", f"/v1/models/{path}:predict", json={"instances": rows, **fields})


def factor(server, path):
    return ask(server, path).json().get("predictions", [None])[0]


def status(server, path):
    found = server.request("GET", f"/v1/models/{path}").json().get("model_version_status", [])
    return {int(v["version"]): v["status"]["error_message"] or v["state"] for v in found}


def test_what_is_not_honoured_is_logged(server):
    for name in ("--num_load_threads", "pad_variable_length_inputs"):
        assert f"{name} is not honoured" in server.log


def test_policies_and_labels_follow_the_config_file_and_a_bad_one_changes_nothing(server, root):
    paths = "scale", "scale/labels/stable", "scale/versions/1", "scale/versions/3"
    assert [factor(server, path) for path in paths] == [2, 1, 1, None]

    (root / "models.config").write_text("model_config_list { config { nmae: 'scale' } }")
    eventually(lambda: "keeping the models as they are" in server.log)
    assert factor(server, "scale") == 2

    configure(root, "latest { num_versions: 2 }", 'version_labels { key: "stable" value: 2 }')
    eventually(lambda: status(server, "scale") == {3: "AVAILABLE", 2: "AVAILABLE", 1: "END"})
    assert [factor(server, path) for path in paths] == [3, 2, None, 3]

    configure(root, "all {}", newline="\r")
    eventually(lambda: factor(server, "scale/versions/1") == 1)
    assert "Unrecognized servable version label" in ask(server, paths[1]).json()["error"]


def test_the_old_version_answers_every_request_until_a_whole_new_one_does(server, root, graph):
    whole, target = graph("scale", factor=2.0), root / "rolling" / "2"
    seen = [factor(server, "rolling")]

    def until(wanted):
        def answered():
            seen.append(factor(server, "rolling"))
            return wanted()

        eventually(answered)

    shutil.copytree(whole, root / "staged")
    (root / "staged" / "saved_model.pb").write_bytes((whole / "saved_model.pb").read_bytes()[:999])
    (root / "staged").rename(target)
    until(lambda: "saved_model.pb" in status(server, "rolling").get(2, ""))
    assert set(seen) == {1}

    shutil.copy(whole / "saved_model.pb", target)
    until(lambda: seen[-1] == 2)
    target.rename(root / "removed")
    until(lambda: seen[-1] == 1)
    assert set(seen) == {1, 2}


def write_warm_up(folder, signature, **inputs):
    import tensorflow as tf

    log = new_message("PredictionLog")
    log.predict_log.request.model_spec.signature_name = signature
    for alias, value in inputs.items():
        proto = tf.make_tensor_proto(value).SerializeToString()
        log.predict_log.request.inputs[alias].ParseFromString(proto)
    (folder / "assets.extra").mkdir()
    with tf.io.TFRecordWriter(f"{folder}/assets.extra/tf_serving_warmup_requests") as writer:
        for _ in range(3):
            writer.write(log.SerializeToString())


def test_warm_up_requests_are_replayed_and_a_failing_one_keeps_the_version_out(server, root, graph):
    def add_version(number, alias):
        staged = shutil.copytree(graph("scale", factor=float(number)), root / "warm" / "staged")
        write_warm_up(staged, "", **{alias: [1.0, 2.0]})
        staged.rename(root / "warm" / str(number))

    add_version(2, "x")
    eventually(lambda: factor(server, "warm") == 2)
    assert "warmed up warm/2 with 3 requests" in server.log

    add_version(3, "unknown")
    eventually(lambda: "warm-up failed at record 1" in status(server, "warm").get(3, ""))
    assert factor(server, "warm") == 2


def test_a_warm_up_request_for_a_signature_that_is_not_served_is_left_out(server, root, graph):
    staged = shutil.copytree(graph("zoo"), root / "zoo" / "staged")
    write_warm_up(staged, "remember", word=["new"])
    staged.rename(root / "zoo" / "2")
    eventually(lambda: status(server, "zoo") == {2: "AVAILABLE", 1: "END"})


def test_concurrent_requests_share_a_padded_batch_and_a_bad_one_fails_alone(server):
    def size(rows):
        return ask(server, "zoo", rows, signature_name="size").json()

    size([0] * 4)  # The first call is slow.
    with ThreadPoolExecutor(3) as pool:
        one, two, bad = pool.map(size, [[1], [1, 2], ["a"]])
    assert (one, two) == ({"predictions": [4]}, {"predictions": [4, 4]})
    assert "'x'" in bad["error"]
    assert "max_batch_size of 4" in size([0] * 5)["error"]
    assert b'varhouse_batch_rows_count{model="zoo"}' in server.request("GET", "/metrics").data


def test_a_signature_with_a_ragged_output_runs_unbatched(server, graph):
    with server.client() as client:
        model = client.model("unusual")
        model.add_version(graph("unusual_signatures"))
        found = model.predict({"text": ["a b", "c", "d", "e", "f"]}, signature="ragged")
    assert found["words_1"].tolist() == [0, 2, 3, 4, 5, 6]


def test_a_signature_that_never_ends_times_out(server):
    assert ask(server, "zoo", signature_name="spin").status == 504
    assert factor(server, "zoo") == 3


def test_a_model_by_name_and_base_path(tmp_path, root):
    flags = "--model_name=m", f"--model_base_path={root}/scale", "--rest_api_port=0"
    with Server(tmp_path, *flags) as server:
        assert list(status(server, "m")) == [3]
        assert server.request("GET", "/v1/models/m/variables/factor").json()["value"] == 3


def test_what_tensorflow_serving_starts_with(tmp_path, root):
    (tmp_path / "models").write_text(
        "model_config_list {"
        + "".join(
            f"""config {{ name: "{name}" base_path: "{root}/rolling" model_platform: "tensorflow"
                version_labels {{ key: "{name}" value: 1 }}
                logging_config {{ sampling_config {{ sampling_rate: 0.1 attributes: 1 }} }} }}"""
            for name in ("_m", "team@model", "a+b")
        )
        + "}"
    )
    (tmp_path / "batching").write_text(
        "max_batch_size { value: 8 } enable_large_batch_splitting { value: true } "
        "max_execution_batch_size { value: 4 } allowed_batch_sizes: [2, 4, 8]"
    )
    flags = f"""--rest_api_port=0 --rest_api_timeout_in_ms=0 --num_request_iterations_for_warmup=0
        --model_config_file={tmp_path}/models --enable_batching
        --batching_parameters_file={tmp_path}/batching
        --ssl_config_file= --monitoring_config_file= --grpc_socket_path="""
    with Server(tmp_path / "store", *flags.split(), predict=True) as server:
        for name in ("_m", "team@model", "team%40model", "a+b", "a%2Bb"):
            assert factor(server, f"{name}/labels/{name}") == 1
        assert "factor" in command("ls", f"{server.url}/v1/models/a%2Bb/labels/a+b").stdout


def test_an_empty_path_is_no_path():
    settings = Settings(model_config_file="", batching_parameters_file="")
    assert (settings.model_config_file, settings.batching_parameters_file) == (None, None)


@pytest.mark.parametrize(
    ("flag", "text", "reason"),
    [
        ("--model_config_file=file", "", "expected `model_config_list"),
        ("--model_config_file=file", '{"model_config_list": {}}', "protobuf's text format"),
        (
            "--model_config_file=file",
            'model_config_list { config { name: "m" base_path: "hdfs://b/m" } }',
            "found hdfs://",
        ),
        ("--batching_parameters_file=file", "", "add --enable-batching"),
        ("--saved_model_tags=serve,gpu", "", "cannot be honoured"),
        ("--monitoring_config_file=file", "prometheus_config {enable: true path: 'x'}", "a path"),
        ("--model_name=m", "", "no --model-base-path"),
        ("--enable_batching=maybe", "", "expected true or false"),
        ("--no_such_flag=1", "", "No such option"),
    ],
)
def test_what_cannot_work_stops_the_start(tmp_path, flag, text, reason):
    (tmp_path / "file").write_text(text)
    done = command("serve", "--rest_api_port=0", flag, cwd=tmp_path)
    assert done.returncode == 2
    assert reason in done.stderr
