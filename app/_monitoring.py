"""Read TensorFlow Serving's monitoring file."""

import re

from ..tensor import InvalidArgumentError
from ._settings import Settings
from ._text_proto import read_message

_USUAL_PATH = "/monitoring/prometheus/metrics"
_PATH = re.compile(r"(/[A-Za-z0-9._~-]+)+/?")


def monitoring_path(settings: Settings) -> str | None:
    """Where `monitoring_config_file` wants metrics to be served, if anywhere."""
    file = settings.monitoring_config_file
    if file is None:
        return None
    config = read_message("MonitoringConfig", file).prometheus_config
    if not config.enable:
        return None
    path = config.path or _USUAL_PATH
    if not _PATH.fullmatch(path):
        raise InvalidArgumentError(f"{file}: expected a path such as {_USUAL_PATH}, found {path!r}")
    return path
