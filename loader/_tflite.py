"""The constants of a TFLite model, read straight from its FlatBuffer with every offset checked."""

import math
import struct
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from ..tensor import DataLossError, DType, Quantization, UnimplementedError
from ..tensor.dtypes import Array
from ..tensor.spec import Shape, format_shape
from ._source import Contents
from ._stored import Decoded, Stored, laid_out
from .files import File
from .tensorflow.tensor_proto import checked_shape

# TensorType, in the order of its numbers.
_TYPES = """FLOAT32 FLOAT16 INT32 UINT8 INT64 STRING BOOL INT16 COMPLEX64 INT8 FLOAT64 COMPLEX128
UINT64 RESOURCE VARIANT UINT32 UINT16 INT4 BFLOAT16 INT2 UINT4 FLOAT8_E4M3FN FLOAT8_E5M2"""
_DTYPES = dict(enumerate(DType.from_spelling("tflite", name) for name in _TYPES.split()))


class _Reader:
    """Offsets may be shared, so a small file could be read without end. This stops that."""

    def __init__(self, file: File) -> None:
        self.file = file
        self._allowance = 16 * file.size

    def read(self, offset: int, size: int) -> memoryview:
        self._allowance -= size
        if self._allowance < 0:
            raise DataLossError(f"{self.file.name} is damaged: its tables repeat without end")
        return self.file.read(offset, size)

    def number(self, offset: int, code: str) -> int:
        return struct.unpack(f"<{code}", self.read(offset, struct.calcsize(code)))[0]


class _Table:
    """A FlatBuffer table, given the place of the offset that leads to it. Fields go by slot."""

    def __init__(self, reader: _Reader, pointer: int) -> None:
        self._reader = reader
        self._at = pointer + reader.number(pointer, "I")
        self._slots = self._at - reader.number(self._at, "i")
        self._slot_count = reader.number(self._slots, "H") // 2 - 2

    def field(self, slot: int) -> int | None:
        offset = slot < self._slot_count and self._reader.number(self._slots + 4 + 2 * slot, "H")
        return self._at + offset if offset else None

    def number(self, slot: int, code: str) -> int:
        return 0 if (at := self.field(slot)) is None else self._reader.number(at, code)

    def table(self, slot: int) -> "_Table | None":
        return None if (at := self.field(slot)) is None else _Table(self._reader, at)

    def vector(self, slot: int) -> tuple[int, int]:
        """Where a vector's items start, and how many there are."""
        if (at := self.field(slot)) is None:
            return 0, 0
        at += self._reader.number(at, "I")
        return at + 4, self._reader.number(at, "I")

    def items(self, slot: int, item: str) -> tuple[Any, ...]:
        at, count = self.vector(slot)
        self._reader.file.require(at, size := count * np.dtype(item).itemsize)
        return tuple(np.frombuffer(self._reader.read(at, size), item).tolist())

    def tables(self, slot: int) -> Iterator["_Table"]:
        at, count = self.vector(slot)
        return (_Table(self._reader, at + 4 * index) for index in range(count))


def read(file: File) -> Contents:
    found, model = Contents("tflite"), _Table(_Reader(file), 0)
    # Past 2 GB the bytes follow the FlatBuffer, and an offset from the file's start finds them.
    buffers = [
        (b.number(1, "Q"), b.number(2, "Q")) if b.number(1, "Q") > 1 else b.vector(0)
        for b in model.tables(4)
    ]
    seen: set[tuple[object, ...]] = set()
    for graph_number, graph in enumerate(model.tables(2)):
        for number, tensor in enumerate(graph.tables(0)):
            name = bytes(tensor.items(3, "u1")).decode(errors="backslashreplace")
            where, buffer = f"tensor {name!r} in {file.name}", tensor.number(2, "I")
            if buffer >= len(buffers):
                raise DataLossError(f"{where} is damaged: it has no buffer {buffer}")
            if tensor.number(10, "I"):
                raise UnimplementedError(f"{where} is kept in another file; embed the weights")
            if not buffers[buffer][1]:
                continue
            stored = _locate(file, tensor, *buffers[buffer], where)
            identity = name, buffers[buffer], stored.dtype, stored.shape
            if identity not in seen:
                seen.add(identity)
                is_free = name and name not in found.stored
                info = found.add(name if is_free else f"{name}#{graph_number}.{number}", stored)
                info.quantization = _quantization(tensor.table(4))
    return found


def _locate(file: File, tensor: _Table, offset: int, size: int, where: str) -> Stored:
    dtype, shape = _DTYPES.get(tensor.number(1, "b")), checked_shape(tensor.items(0, "<i4"), where)
    if not dtype or dtype.kind == "opaque":
        raise UnimplementedError(f"{where} has type {tensor.number(1, 'b')}, which is no tensor's")
    if tensor.field(6):
        raise UnimplementedError(f"{where} is sparse; convert without EXPERIMENTAL_SPARSITY")
    file.require(offset, size)
    if dtype.kind == "string":
        if 4 * math.prod(shape) + 8 <= size:
            return Decoded(dtype, shape, partial(_strings, file, offset, size, shape))
    elif (stored := laid_out(dtype, shape, file, offset)).size_in_file == size:
        return stored
    raise DataLossError(f"{where} is damaged: {size:,} bytes are not {dtype}{format_shape(shape)}")


def _strings(file: File, offset: int, size: int, shape: Shape) -> Iterator[Array]:
    data = bytes(file.read(offset, size))
    count, *ends = np.frombuffer(data, "<u4", math.prod(shape) + 2).tolist()
    if count != math.prod(shape) or ends != sorted(ends) or ends[-1] > size:
        raise DataLossError(f"{file.name} is damaged: the strings at offset {offset:,} overlap")
    yield np.array([data[start:end] for start, end in pairwise(ends)], object)


def _quantization(table: _Table | None) -> Quantization | None:
    if not table or not (scale := table.items(2, "<f4")):
        return None
    return Quantization(scale, table.items(3, "<i8") or (0,) * len(scale), table.number(6, "i"))
