"""Which models to serve: the PATHs, and what TensorFlow Serving's flags and file name."""

import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...predict.door import MODEL_TYPES
from ...runtime.names import check_name
from ...tensor import InvalidArgumentError, VarhouseError
from .._settings import Settings
from .._text_proto import read_message
from .folders import Policy, Watched, by_name, numbered

_log = logging.getLogger("varhouse")


def served_models(
    settings: Settings, warn: Callable[[str], object] = lambda _: None
) -> list[Watched]:
    """The models that the PATHs, `model_base_path` and `model_config_file` name together."""
    models = [Watched.parse(text) for text in settings.models]
    if settings.model_config_file:
        if settings.model_name or settings.model_base_path:
            warn("--model-name and --model-base-path are ignored beside --model-config-file")
        models += _configured(settings.model_config_file, warn)
    elif settings.model_base_path:
        name = settings.model_name or "default"
        models.append(Watched(name, _base_path(name, settings.model_base_path, warn), True))
    elif settings.model_name:
        raise InvalidArgumentError("found --model-name but no --model-base-path; give both")
    return list(by_name(models).values())


class ConfigPoller:
    """Passes on the models to serve, at once and then whenever `model_config_file` changes.

    The service owns it. It reads on a thread of its own, and a bad file changes nothing.
    """

    def __init__(self, settings: Settings, watch: Callable[[list[Watched]], object]) -> None:
        self._settings, self._watch = settings, watch
        self._models = served_models(settings)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="varhouse-config", daemon=True)
        watch(self._models)
        if settings.model_config_file and settings.model_config_file_poll_wait_seconds:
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
                if str(error) != reported:
                    _log.error("keeping the models as they are: %s", error)
                reported = str(error)
                continue
            reported = None
            if models != self._models:
                for warning in warnings:
                    _log.warning("%s", warning)
                self._watch(models)
                self._models = models


def _configured(file: Path, warn: Callable[[str], object]) -> list[Watched]:
    config = read_message("ModelServerConfig", file)
    try:
        if not config.HasField("model_config_list"):
            raise InvalidArgumentError("expected `model_config_list { config { ... } }`")
        return [_watched(model, warn) for model in config.model_config_list.config]
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{file}: {error}") from None


def _watched(config: Any, warn: Callable[[str], object]) -> Watched:
    name = config.name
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
    policy = _policy(config.model_version_policy)
    for label, version in config.version_labels.items():
        check_name("label", label)
        if version < 0 or (policy.only is not None and version not in policy.only):
            raise InvalidArgumentError(
                f"label {label!r} of model {name!r} names version {version}, which its "
                "model_version_policy does not serve"
            )
    return Watched(name, path, True, policy, dict(config.version_labels))


def _policy(chosen: Any) -> Policy:
    match chosen.WhichOneof("kind"):
        case "all":
            return Policy(latest=None)
        case "specific":
            return Policy(latest=None, only=frozenset(chosen.specific.versions))
        case _:
            return Policy(latest=chosen.latest.num_versions or 1)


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
