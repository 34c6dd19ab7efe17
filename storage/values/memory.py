"""Room for what no file holds yet: changed rows, and whole copies with those rows in them."""

import math
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from ...runtime.forks import on_fork
from ...tensor.buffers import aligned_empty
from ...tensor.dtypes import Array
from ...tensor.spec import Shape
from .. import _disk

_COUNTED_FROM = 1 << 20


class Memory:
    """Hands out private memory up to `budget` bytes, and beyond it pages of nameless files.

    The kernel may write those to the disk, so they pass no container's limit. An array's bytes
    count until its last view is gone. Thread-safe.
    """

    def __init__(self, folder: Path, budget: int) -> None:
        self.budget, self._folder = budget, folder
        self._sizes: dict[object, int] = {}
        self._new_lock()
        on_fork(child=self._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.Lock()

    def empty(self, shape: Shape, dtype: np.dtype[Any], *, on_disk: bool = False) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < _COUNTED_FROM or dtype.hasobject:
            return aligned_empty(shape, dtype)
        with self._lock:
            if not on_disk and sum(self._sizes.copy().values()) + size <= self.budget:
                array, key = aligned_empty(shape, dtype), object()
                self._sizes[key] = size
                weakref.finalize(array.base, self._sizes.pop, key).atexit = False
                return array
        return np.frombuffer(_disk.zeros(self._folder, size), dtype).reshape(shape)
