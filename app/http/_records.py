"""Versions, labels and revisions as JSON, in the form that the caller can read."""

from typing import Any

from ...runtime import Label, ModelInfo, Revision, VersionInfo
from ._request import Request

_FIRST_RELEASE_FIELDS = {
    VersionInfo: ("version", "state", "revision", "error"),
    Label: ("version", "revision"),
    Revision: ("version", "revision", "time", "message", "changed", "names"),
}


def record(request: Request, item: VersionInfo | Label | Revision) -> Any:
    """The first release's client rejects any newer field."""
    if not request.is_from_first_release:
        return item
    return {name: getattr(item, name) for name in _FIRST_RELEASE_FIELDS[type(item)]}


def model_record(request: Request, model: ModelInfo) -> dict[str, Any]:
    return {
        "name": model.name,
        "versions": [record(request, version) for version in model.versions],
        "labels": {name: record(request, label) for name, label in model.labels.items()},
    }
