"""The entries that a graph's initializers put in a table: from constants, or from a text file."""

from dataclasses import dataclass

import numpy as np

from ...tensor import DType, Source
from ...tensor.dtypes import Array
from ...tensor.tables.comparison import unequal_rows
from ...tensor.tables.layout import Entries, Table
from ..files import contents
from ._constants import Constant
from .dataflow import ASSET, Op
from .tensor_proto import known_dtype, proto_chunks

WHOLE_LINE, LINE_NUMBER = -2, -1

_FREE_VALUES = 1 << 20  # A few bytes can stand for any number; past this, the file must be as long.
_DEEPEST = 8


class UnreadableError(Exception):
    """Says why a table's entries cannot be told from the model's files."""


@dataclass(frozen=True)
class TextFile:
    """How an initializer reads an asset. An index is a column, WHOLE_LINE or LINE_NUMBER."""

    path: str
    key_index: int
    value_index: int
    lines: int
    delimiter: bytes
    offset: int

    @staticmethod
    def of(fill: Op) -> "TextFile | None":
        if not fill.kind.startswith("InitializeTableFromTextFile") or len(fill.inputs) != 2:
            return None
        path = fill.inputs[1].op
        if path.kind == "ReadVariableOp" and (holder := path.target()) and holder.filled_by:
            path = holder.filled_by[0].inputs[-1].op  # TF2 keeps an asset's path in a variable.
        if path.kind != ASSET:
            raise UnreadableError("it is filled from a file that is not among the model's assets")

        def number(name: str, default: int) -> int:
            return fill.attrs[name].i if name in fill.attrs else default

        return TextFile(
            f"assets/{path.name}",
            key_index=number("key_index", 0),
            value_index=number("value_index", 0),
            lines=number("vocab_size", -1),
            delimiter=fill.attrs["delimiter"].s if "delimiter" in fill.attrs else b"\t",
            offset=number("offset", 0),
        )


def initial_entries(source: Source, fill: Op, table: Table, graph_bytes: int) -> Entries:
    if file := TextFile.of(fill):
        keys, values = _from_file(source, file, table)
    elif fill.kind.startswith(("LookupTableImport", "InitializeTable")) and len(fill.inputs) == 3:
        most = max(_FREE_VALUES, graph_bytes)
        keys, values = (_evaluate(edge.op, most, _DEEPEST) for edge in fill.inputs[1:])
    else:
        raise UnreadableError(f"it is filled by {fill.kind}, which only TensorFlow can run")
    dtypes = table.key_dtype.numpy, table.value_dtype.numpy
    if (keys.dtype, values.dtype) != dtypes or values.shape != keys.shape + table.value_shape:
        raise UnreadableError("its keys and values do not fit it")
    return _distinct(keys.reshape(-1), values.reshape(keys.size, *table.value_shape))


def _evaluate(op: Op, most: int, depth: int) -> Array:
    """The value of a constant, or of the few operations with which ids are usually counted."""
    if constant := Constant.of(op):
        if constant.size > most or constant.dtype.kind == "opaque":
            raise UnreadableError(f"its constant {op.name!r} is {constant}")
        chunks = proto_chunks(constant.proto, constant.dtype, constant.shape, constant.where)
        return np.concatenate(list(chunks)).reshape(constant.shape)
    inputs = (_evaluate(edge.op, most, depth - 1) for edge in op.inputs)
    if depth and op.kind == "Cast" and "DstT" in op.attrs and len(op.inputs) == 1:
        value, dtype = next(inputs), known_dtype(op.attrs["DstT"].type, op.name)
        if value.dtype.kind in "iu" and dtype.kind in ("int", "float"):
            return value.astype(dtype.numpy)
    elif depth and op.kind == "Size" and len(op.inputs) == 1:
        is_wide = "out_type" in op.attrs and op.attrs["out_type"].type == DType.of("int64").number
        return np.array(next(inputs).size, np.int64 if is_wide else np.int32)
    elif depth and op.kind == "Range" and len(op.inputs) == 3:
        start, stop, step = inputs
        are_integers = all(x.dtype.kind == "i" and not x.ndim for x in (start, stop, step))
        if are_integers and step and abs((int(stop) - int(start)) // int(step)) <= most:
            return np.arange(int(start), int(stop), int(step), dtype=start.dtype)
    raise UnreadableError(f"its entries come from {op.kind}, which only TensorFlow can run")


def _from_file(source: Source, file: TextFile, table: Table) -> tuple[Array, Array]:
    if file.path not in source.attachments:
        raise UnreadableError(f"{file.path} is missing")
    text = bytes(contents(source.attachments[file.path]))
    lines = text.replace(b"\r\n", b"\n").removesuffix(b"\r").split(b"\n")
    if not lines[-1]:
        lines.pop()
    if len(lines) < file.lines:
        raise UnreadableError(f"{file.path} has {len(lines)} lines, not {file.lines}")
    if file.lines >= 0:
        del lines[file.lines :]
    if b"" in lines:
        raise UnreadableError(f"line {lines.index(b'') + 1} of {file.path} is empty")
    try:
        keys = _column(lines, file, file.key_index, table.key_dtype)
        return keys, _column(lines, file, file.value_index, table.value_dtype)
    except (ValueError, IndexError, OverflowError):
        kinds = f"{table.key_dtype} and {table.value_dtype}"
        raise UnreadableError(f"{file.path} does not have {kinds} in each line") from None


def _column(lines: list[bytes], file: TextFile, index: int, dtype: DType) -> Array:
    if index == LINE_NUMBER:
        return np.arange(file.offset, file.offset + len(lines))
    cells = lines if index == WHOLE_LINE else [line.split(file.delimiter)[index] for line in lines]
    parse = {"string": bytes, "int": int}.get(dtype.kind, float)
    return np.fromiter(map(parse, cells), dtype.numpy, len(cells))


def _distinct(keys: Array, values: Array) -> Entries:
    """TensorFlow takes a key twice, if it has the same value both times."""
    listed = keys.tolist()
    if len(set(listed)) == len(listed):
        return Entries(keys, values)
    last = dict(zip(listed, range(len(listed)), strict=True))
    differs = unequal_rows(values, values[[last[key] for key in listed]])
    if differs.any():
        raise UnreadableError(f"it is given two values for {listed[int(differs.argmax())]!r}")
    kept = list(last.values())
    return Entries(keys[kept], values[kept])
