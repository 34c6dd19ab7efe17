"""TensorFlow's SignatureDefs of the versions in use, since parsing a graph each time is slow."""

import threading
from typing import Any

from ...loader.tensorflow.saved_model import graph_file, meta_graph
from ...storage.records import Head
from ...tensor import Source

_VERSIONS = 256


class SignatureDefs:
    """Each version's, serialized and by name. The service owns it, and any thread may use it."""

    def __init__(self) -> None:
        self._known: dict[object, dict[str, bytes]] = {}
        self._lock = threading.Lock()

    def cached(self, head: Head) -> dict[str, bytes] | None:
        return self._known.get(head.version_id)

    def load(self, head: Head, source: Source) -> dict[str, bytes]:
        """It blocks, unless they are `cached`."""
        found = self.cached(head)
        if found is None:
            parsed: Any = meta_graph(source).signature_def if graph_file(source) else {}
            found = {name: item.SerializeToString() for name, item in sorted(parsed.items())}
            with self._lock:
                if len(self._known) >= _VERSIONS:
                    del self._known[next(iter(self._known))]
                self._known[head.version_id] = found
        return found
