"""The base of every Source that may keep a model's graph or object graph among its attachments."""

from functools import cached_property

from ..tensor import Source
from ..tensor.graph import GraphState
from ..tensor.identity import Structure


class DescribedSource(Source):
    """Works out `structure` and `graph` from the variables and attachments, when first asked.

    So a file, a stored revision of any age and a remote one all answer alike.
    """

    @cached_property
    def structure(self) -> Structure:  # pyright: ignore[reportIncompatibleMethodOverride]
        return super().structure

    @cached_property
    def graph(self) -> GraphState | None:  # pyright: ignore[reportIncompatibleMethodOverride]
        return None
