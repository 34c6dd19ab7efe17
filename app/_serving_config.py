"""TensorFlow Serving's configuration files, and the flags that stand in for them."""

import logging
import os
import threading
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from ..predict.door import MODEL_TYPES, Batching, Options, new_message
from ..runtime.names import check_name
from ..tensor import InvalidArgumentError, VarhouseError
from ._folders import Policy, Watched, by_name, numbered
from ._settings import Settings

_log = logging.getLogger("varhouse")
_MAX_FILE_LENGTH = 16 << 20


def served_models(settings: Settings, warn: Callable[[str], object] = id) -> list[Watched]:
    """The models that the PATHs, `model_base_path` and `model_config_file` name together."""
    models = [Watched.parse(text) for text in settings.models]
    if file := settings.model_config_file:
        if settings.model_name or settings.model_base_path:
            warn("--model-name and --model-base-path are ignored beside --model-config-file")
        models += _configured(file, warn)
    elif settings.model_base_path:
        name = settings.model_name or "default"
        models.append(Watched(name, _base_path(name, settings.model_base_path, warn), True))
    elif settings.model_name:
        raise InvalidArgumentError("found --model-name but no --model-base-path; give both")
    return list(by_name(models).values())


def predict_options(settings: Settings, warn: Callable[[str], object] = id) -> Options:
    return Options(
        batching=_batching(settings, warn),
        allow_unsafe_ops=settings.allow_unsafe_ops,
        warmup_iterations=settings.num_request_iterations_for_warmup * settings.enable_model_warmup,
        timeout=settings.rest_api_timeout_in_ms / 1000,
        max_spare_engines=settings.max_spare_engines,
        threads=settings.rest_api_num_threads,
        intra_op_threads=settings.tensorflow_intra_op_parallelism,
        inter_op_threads=settings.tensorflow_inter_op_parallelism,
    )


class ConfigPoller:
    """Passes on the models of `model_config_file` when they change. A bad file changes nothing."""

    def __init__(self, settings: Settings, watch: Callable[[list[Watched]], object]) -> None:
        self._settings, self._watch = settings, watch
        self._models = served_models(settings)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="varhouse-config", daemon=True)

    def start(self) -> None:
        self._watch(self._models)
        if self._settings.model_config_file and self._settings.model_config_file_poll_wait_seconds:
            self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.ident:
            self._thread.join()

    def _run(self) -> None:
        settings, reported = self._settings, None
        # The PATHs were judged once, at the start.
        fixed = self._models[: len(settings.models)]
        from_file = settings.model_copy(update={"models": []})
        while not self._closing.wait(settings.model_config_file_poll_wait_seconds):
            warnings: list[str] = []
            try:
                models = list(by_name(fixed + served_models(from_file, warnings.append)).values())
            except (VarhouseError, OSError) as error:
                if reported != (reported := str(error)):
                    _log.error("keeping the models as they are: %s", error)
                continue
            reported = None
            if models != self._models:
                for warning in warnings:
                    _log.warning("%s", warning)
                self._watch(models)
                self._models = models


def _parse(kind: str, file: Path) -> Any:
    try:
        with file.open(encoding="utf-8-sig") as opened:
            text = opened.read(_MAX_FILE_LENGTH + 1)
        if len(text) > _MAX_FILE_LENGTH:
            raise ValueError(f"it passes the limit of {_MAX_FILE_LENGTH} characters")
        return text_format.Parse(text, new_message(kind))
    except (text_format.ParseError, ValueError) as error:
        why = str(error).replace("varhouse.tf.", "")[:400]
        raise InvalidArgumentError(
            f"{file} is no {kind} in protobuf's text format, saved as UTF-8: {why}"
        ) from None


def _configured(file: Path, warn: Callable[[str], object]) -> list[Watched]:
    config = _parse("ModelServerConfig", file)
    try:
        if not config.HasField("model_config_list"):
            raise InvalidArgumentError("expected `model_config_list { config { ... } }`")
        return [_watched(model, warn) for model in config.model_config_list.config]
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{file}: {error}") from None


def _watched(config: Any, warn: Callable[[str], object]) -> Watched:
    name, chosen = config.name, config.model_version_policy
    path = _base_path(name, config.base_path, warn)
    if not os.path.isabs(config.base_path):
        raise InvalidArgumentError(
            f"expected an absolute base_path for model {name!r}, found {config.base_path!r}"
        )
    is_other = config.model_type == MODEL_TYPES.index("OTHER")
    if is_other or config.model_platform not in ("", "tensorflow"):
        raise InvalidArgumentError(f'model {name!r} needs `model_platform: "tensorflow"`')
    if config.HasField("logging_config"):
        warn(f"the logging_config of model {name!r} is not honoured: requests are not recorded")
    policy = {
        "all": Policy(None),
        "specific": Policy(None, frozenset(chosen.specific.versions)),
    }.get(chosen.WhichOneof("kind"), Policy(chosen.latest.num_versions or 1))
    for label, version in config.version_labels.items():
        check_name("label", label)
        if version < 0 or (policy.only is not None and version not in policy.only):
            raise InvalidArgumentError(
                f"label {label!r} of model {name!r} names version {version}, which its "
                "model_version_policy does not serve"
            )
    return Watched(name, path, True, policy, dict(config.version_labels))


def _base_path(name: str, text: str, warn: Callable[[str], object]) -> Path:
    check_name("model", name)
    if "://" in text.removeprefix("file://") or "\0" in text:
        raise InvalidArgumentError(
            f"expected a local folder for model {name!r}, found {text!r}; mount or copy it, or "
            "upload the model with `varhouse push`"
        )
    path = Path(os.path.abspath(os.path.expanduser(text.removeprefix("file://"))))
    if not numbered(path):
        warn(f"model {name!r} has no versions yet: expected folders such as {path / '1'}")
    return path


def _batching(settings: Settings, warn: Callable[[str], object]) -> Batching | None:
    flags = {f.name: getattr(settings, f.name, None) for f in fields(Batching)}
    given = {name: value for name, value in flags.items() if value is not None}
    file = settings.batching_parameters_file
    if not settings.enable_batching:
        if file or given:
            raise InvalidArgumentError("found batching parameters; add --enable-batching too")
        return None
    config = _parse("BatchingParameters", file) if file else new_message("BatchingParameters")
    found = {f.name: getattr(value, "value", value) for f, value in config.ListFields()}
    found["allowed_batch_sizes"] = tuple(config.allowed_batch_sizes)
    if found.pop("pad_variable_length_inputs", False):
        warn("pad_variable_length_inputs is not honoured: inputs of other shapes run apart")
    if found.pop("thread_pool_name", None):
        warn("thread_pool_name is not honoured: batches run on the prediction threads")
    is_split = found.pop("enable_large_batch_splitting", False)
    if not is_split and found.pop("max_execution_batch_size", None):
        warn("max_execution_batch_size has no effect without enable_large_batch_splitting")
    return Batching(**found | given)
