"""A TensorFlow session on a SavedModel, with added nodes that change its variables."""

import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from .. import loader
from ..loader.tensorflow.restore_op import RestoreTarget, node_name
from ..loader.tensorflow.saved_model import graph_file
from ..tensor import DType, FailedPreconditionError, Source, VarhouseError, VariableInfo
from ..tensor.delta import Delta
from ..tensor.dtypes import Array
from ._graph import Graph
from ._options import Options
from ._signature import LoadedSignature, Tensors
from ._tensorflow import load_error, run_error, tensorflow

_PREFIX = "varhouse_update"
_CALLABLES_KEPT = 256
_MAX_SCATTER_RANK = 7


class Session:
    """Holds the values of `source`, and runs its signatures.

    An Engine owns it. Runs may overlap, but the engine keeps a change apart from all else.
    """

    def __init__(self, source: Source, options: Options, *, screen: bool) -> None:
        if not graph_file(source):
            raise FailedPreconditionError(
                "it has variables but no graph; only a SavedModel predicts"
            )
        tf = tensorflow()
        self._failure = tf.errors.OpError
        self._timeout_ms = int(options.timeout * 1000)
        folder = Path(tempfile.mkdtemp(prefix="varhouse-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        try:
            graph = Graph(source, screen=screen)
            self.targets = graph.targets
            for name, targets in self.targets.items():
                for target in targets:
                    _add_update_nodes(graph.meta.graph_def, target, source.variables[name])
            with tf.Graph().as_default() as imported:
                tf.graph_util.import_graph_def(graph.meta.graph_def, name="")
            self.signatures = graph.loaded_signatures(imported)
            config = tf.compat.v1.ConfigProto(
                allow_soft_placement=True,
                intra_op_parallelism_threads=options.intra_op_threads,
                inter_op_parallelism_threads=options.inter_op_threads,
                gpu_options={"allow_growth": True},
            )
            session = tf.compat.v1.Session(graph=imported, config=config)
            weakref.finalize(self, session.close)
            self._callable = lru_cache(_CALLABLES_KEPT)(partial(_make_callable, session))
            self._restore(graph, source, folder / "model")
        except (VarhouseError, OSError, MemoryError):
            raise
        except Exception as error:  # A damaged graph fails in many ways, most of them undeclared.
            raise load_error(error) from error

    def _restore(self, graph: Graph, source: Source, folder: Path) -> None:
        """Run the graph's own restore op, because it also fills tables and other state."""
        loader.save(source, folder)
        paths = {tensor: folder / "assets" / name for tensor, name in graph.assets.items()}
        saver = graph.meta.saver_def
        if saver.restore_op_name and len(source):
            prefix = {saver.filename_tensor_name: folder / "variables" / "variables"}
            self._run_with_paths([saver.restore_op_name], paths | prefix)
        shutil.rmtree(folder / "variables", ignore_errors=True)
        self.assign({source.variables[name]: source[name] for name in graph.unrestored})
        if graph.init_ops:
            self._run_with_paths(graph.init_ops, paths)

    def _run_with_paths(self, ops: Sequence[str], feeds: Mapping[str, Path]) -> None:
        values = (np.array(bytes(path), object) for path in feeds.values())
        self._callable(tuple(feeds), (), tuple(map(node_name, ops)), 0)(*values)

    def runner(
        self, signature: LoadedSignature, *, on_this_thread: bool = False
    ) -> Callable[[Tensors], Tensors]:
        """A function that runs a signature. Making it is slow: TensorFlow optimizes the graph."""
        # TensorFlow refuses a tensor that is named twice, or both fed and fetched.
        feeds = {
            tensor: (alias, signature.inputs[alias].dtype)
            for alias, tensor in signature.feeds.items()
        }
        fetches = tuple(dict.fromkeys(t for t in signature.fetches.values() if t not in feeds))
        failure, what = self._failure, f"signature {signature.name!r} failed"
        call: Callable[..., list[Any]] = lambda *_: []  # noqa: E731
        try:
            if fetches:
                timeout = None if on_this_thread else self._timeout_ms
                call = self._callable(tuple(feeds), fetches, (), timeout)
        except failure as error:
            raise load_error(error) from None

        def run(inputs: Tensors) -> Tensors:
            values = [_to_tensorflow(inputs[alias], dtype) for alias, dtype in feeds.values()]
            try:
                found = dict(zip((*feeds, *fetches), (*values, *call(*values)), strict=True))
            except failure as error:
                signature.accept(inputs, strict=True)  # The likelier cause, if there is one.
                raise run_error(error, f"{what} on {', '.join(map(repr, inputs))}") from None
            return {alias: _from_tensorflow(found[t]) for alias, t in signature.fetches.items()}

        return run

    def read(self, info: VariableInfo, targets: Sequence[RestoreTarget] = ()) -> Array:
        """A copy of a variable, through `targets` or else through all of its nodes."""
        targets = targets or self.targets[info.name]
        fetches = tuple(f"{_PREFIX}/{target.node}/read:0" for target in targets)
        parts = [_from_tensorflow(part) for part in self._callable((), fetches, (), None)()]
        if not targets[0].slice:
            return parts[0]
        whole = np.empty(info.shape, info.dtype.numpy)
        for target, part in zip(targets, parts, strict=True):
            whole[target.slice] = part
        return whole

    def assign(self, values: Mapping[VariableInfo, Array]) -> None:
        """Replace whole values. TensorFlow may share an array's memory, and never writes to it."""
        feeds = {
            f"{_PREFIX}/{target.node}": _to_tensorflow(value[target.slice or ...], info.dtype)
            for info, value in sorted(values.items(), key=lambda item: item[0].name)
            for target in self.targets[info.name]
        }
        if feeds:
            placeholders = tuple(f"{node}/value:0" for node in feeds)
            assignments = tuple(f"{node}/assign" for node in feeds)
            self._callable(placeholders, (), assignments, None)(*feeds.values())

    def apply(self, info: VariableInfo, delta: Delta) -> None:
        """Change some rows or elements in place."""
        if not _can_scatter(info):
            value = self.read(info).copy()
            delta.apply(value)
            self.assign({info: value})
            return
        depth = len(info.shape) if delta.values.shape[1] == 1 else 1
        indices = np.stack(np.unravel_index(delta.indices.astype(np.int64), info.shape[:depth]), 1)
        values = delta.values.reshape(-1, *info.shape[depth:])
        for target in self.targets[info.name]:
            node = f"{_PREFIX}/{target.node}"
            feeds = (f"{node}/indices:0", f"{node}/value:0")
            scatter = self._callable(feeds, (), (f"{node}/scatter",), None)
            scatter(*_within(target.slice, info, indices, values))


def _make_callable(
    session: Any,
    feeds: tuple[str, ...],
    fetches: tuple[str, ...],
    targets: tuple[str, ...],
    timeout_ms: int | None,
) -> Callable[..., list[Any]]:
    """With None, ops run one by one on the caller's thread, which saves a hand-over."""
    run = {"inter_op_thread_pool": -1} if timeout_ms is None else {"timeout_in_ms": timeout_ms}
    options = tensorflow("core.protobuf.config_pb2").CallableOptions(
        feed=feeds, fetch=fetches, target=targets, run_options=run
    )
    # The public `run` and `make_callable` spend 0.1 ms a call in Python, ten times this one.
    return session._make_callable_from_options(options)


def _add_update_nodes(graph_def: Any, target: RestoreTarget, info: VariableInfo) -> None:
    """Written as protos, which is far quicker than TensorFlow's Python op builders."""

    def add(name: str, op: str, *inputs: str, **types: int) -> Any:
        node = graph_def.node.add(name=f"{_PREFIX}/{target.node}/{name}", op=op, input=inputs)
        for key, number in types.items():
            node.attr[key].type = number
        return node

    dtype, int64, variable = info.dtype.number, DType.of("int64").number, target.node
    value = add("value", "Placeholder", dtype=dtype).name
    indices = add("indices", "Placeholder", dtype=int64).name
    if target.op == "VarHandleOp":
        add("read", "ReadVariableOp", variable, dtype=dtype)
        add("assign", "AssignVariableOp", variable, value, dtype=dtype)
    else:
        add("read", "Identity", variable, T=dtype)
        add("assign", "Assign", variable, value, T=dtype).attr["validate_shape"].b = False
    if not _can_scatter(info):
        return
    if target.op == "VarHandleOp":
        # A scatter would otherwise make every later read of the whole variable a copy.
        op = "ResourceScatterNdUpdate"
        rows = add("rows", op, variable, indices, value, T=dtype, Tindices=int64)
        add("scatter", "DisableCopyOnRead", variable, f"^{rows.name}")
    else:
        add("scatter", "ScatterNdUpdate", variable, indices, value, T=dtype, Tindices=int64)


def _can_scatter(info: VariableInfo) -> bool:
    dtype = info.dtype
    has_kernel = dtype.name == "bfloat16" or not (dtype.is_extended or dtype.kind == "quantized")
    return has_kernel and 0 < len(info.declared_shape or ()) <= _MAX_SCATTER_RANK


def _within(
    part: tuple[slice, ...] | None, info: VariableInfo, indices: Array, values: Array
) -> tuple[Array, Array]:
    """The updates that fall in a partition, in its own coordinates."""
    if part is None:
        return indices, values
    depth = indices.shape[1]
    bounds = np.array([s.indices(n)[:2] for s, n in zip(part, info.shape, strict=True)])[:depth]
    inside = ((indices >= bounds[:, 0]) & (indices < bounds[:, 1])).all(axis=1)
    return indices[inside] - bounds[:, 0], values[(inside, *part[depth:])]


def _to_tensorflow(value: Array, dtype: DType | None) -> Array:
    if dtype and dtype.kind == "quantized":
        return value.view(tensorflow().as_dtype(dtype.number).as_numpy_dtype)
    return value


def _from_tensorflow(value: Any) -> Array:
    array: Array = np.asarray(value, object if isinstance(value, bytes) else None)
    return array.view(DType.of(array.dtype).numpy) if array.dtype.names else array
