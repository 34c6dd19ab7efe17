"""Snapshots, futures and followers, written once for a file, a store and a client."""

from ._future import TensorFuture, VariableKey
from ._mirror import Mirror
from ._publisher import Publisher
from ._snapshot import Snapshot
from ._writer import Transaction
from .model import Model
from .records import Change, Changes, Event, Label, ModelInfo, Revision, VersionInfo

__all__ = [
    "Change",
    "Changes",
    "Event",
    "Label",
    "Mirror",
    "Model",
    "ModelInfo",
    "Publisher",
    "Revision",
    "Snapshot",
    "TensorFuture",
    "Transaction",
    "VariableKey",
    "VersionInfo",
]
