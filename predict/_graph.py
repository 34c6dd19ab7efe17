"""A SavedModel's graph, read and checked before TensorFlow runs any of it."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import text_format

from ..loader.files import contents
from ..loader.tensorflow import startup
from ..loader.tensorflow.dataflow import Dataflow
from ..loader.tensorflow.restore_op import RestoreTarget, node_name, restore_targets
from ..loader.tensorflow.saved_model import graph_file
from ..tensor import DType, PermissionDeniedError, Source, TensorSpec
from ..tensor.notices import some_of
from ._effects import GraphEffects
from ._signature import LoadedSignature
from ._state import bookkeeping, unfilled
from ._tensorflow import lacks, tensorflow


class Graph:
    """The meta graph of `source`. With `screen`, ops that leave the process are refused.

    `targets` are the nodes of each variable, and `unrestored` the variables with a node that the
    restore op does not fill. `assets` maps a tensor to the file whose path it is fed while loading.
    A Session uses it on one thread while it loads, and then drops it.
    """

    def __init__(self, source: Source, *, screen: bool) -> None:
        self.meta = _meta_graph(source)
        self.assets = startup.assets(self.meta)
        self.init_ops = startup.init_ops(self.meta)
        self.targets = startup.variable_nodes(self.meta, source)
        self.unrestored = _unrestored(self.meta, self.targets)
        self._signatures = startup.callable_signatures(self.meta)
        walker = GraphEffects(self.meta.graph_def, set(map(node_name, self.assets)))
        self._effects = {
            name: walker.of(_tensors(s.outputs).values(), _tensors(s.inputs).values())
            for name, s in self._signatures.items()
        }
        self._check_ops(walker, screen)

        flow = Dataflow(self.meta)
        held = {
            target.node: source.variables[name]
            for name, targets in self.targets.items()
            for target in targets
        }
        written = {node for effects in self._effects.values() for node in effects.variables}
        self._bookkeeping = bookkeeping(flow, {node: held.get(node) for node in written})
        loading = flow.initializers + flow.writes_of([self.meta.saver_def.restore_op_name])
        filled = {*map(flow.node, held), *(write.target() for write in loading)}
        self._unfilled = {name: unfilled(run, filled) for name, run in flow.signatures.items()}

    def loaded_signatures(self, graph: Any) -> dict[str, LoadedSignature]:
        """The signatures, given the imported `tf.Graph`, which knows what old ones leave out."""
        return {name: self._loaded(name, graph) for name in self._signatures}

    def _check_ops(self, walker: GraphEffects, screen: bool) -> None:
        saver = self.meta.saver_def
        total = walker.of(
            [saver.restore_op_name, *self.init_ops],
            [saver.filename_tensor_name, *self.assets],
            loading=True,
        )
        for effects in self._effects.values():
            total.merge(effects)
        missing = walker.missing(total.ops)
        if missing:
            raise lacks(missing)
        unsafe = sorted(total.unsafe)
        if screen and unsafe:
            raise PermissionDeniedError(
                f"the uploaded graph has ops that touch files or run Python: {', '.join(unsafe)}. "
                "If you trust it, start the server with --allow-unsafe-ops",
                ({"op": op} for op in unsafe),
            )

    def _loaded(self, name: str, graph: Any) -> LoadedSignature:
        signature = self._signatures[name]
        feeds, fetches = _tensors(signature.inputs), _tensors(signature.outputs)
        inputs = {a: _spec(signature.inputs[a], graph, tensor) for a, tensor in feeds.items()}
        outputs = {a: _spec(signature.outputs[a], graph, tensor) for a, tensor in fetches.items()}
        return LoadedSignature(
            name,
            inputs,
            outputs,
            feeds,
            fetches,
            writes=self._writes(name),
            may_linger=self._effects[name].may_linger,
            refusal=self._refusal(name, {**inputs, **outputs}),
        )

    def _writes(self, name: str) -> dict[str, list[RestoreTarget]]:
        """Bookkeeping alone is no write. Beside a real write it is committed too."""
        nodes = self._effects[name].variables
        if nodes <= self._bookkeeping:
            return {}
        return {
            variable: [target for target in targets if target.slice or target.node in nodes]
            for variable, targets in self.targets.items()
            if any(target.node in nodes for target in targets)
        }

    def _refusal(self, name: str, specs: Mapping[str, TensorSpec]) -> str | None:
        effects = self._effects[name]
        stored = {target.node for targets in self.targets.values() for target in targets}
        unstored = sorted((effects.variables - stored - self._bookkeeping) | effects.tables)
        if unstored:
            return (
                f"it changes {some_of(unstored)}, which is no stored variable, so its answers "
                "would belong to no revision"
            )
        if self._unfilled[name]:
            return (
                f"it reads {some_of(self._unfilled[name])}, which the model neither stores nor "
                "initializes; export it with all of its variables and its tables' initializers"
            )
        for alias, spec in specs.items():
            if not spec.dtype or spec.dtype.kind == "opaque":
                return f"{alias!r} is no dense tensor; export the signature with dense ones"
        return None


def _meta_graph(source: Source) -> Any:
    name = str(graph_file(source))
    model = tensorflow("core.protobuf.saved_model_pb2").SavedModel()
    data = bytes(contents(source.attachments[name]))
    if name.endswith("txt"):
        text_format.Parse(data, model)
    else:
        model.ParseFromString(data)
    return next(g for g in model.meta_graphs if set(g.meta_info_def.tags) == set(source.tags))


def _unrestored(meta: Any, targets: Mapping[str, list[RestoreTarget]]) -> list[str]:
    by_key = restore_targets(meta) if meta.saver_def.restore_op_name else {}
    restored = {target.node for listed in by_key.values() for target in listed}
    return [name for name in targets if any(t.node not in restored for t in targets[name])]


def _tensors(infos: Mapping[str, Any]) -> dict[str, str]:
    """Tensor names by alias. A sparse or ragged tensor has none."""
    return {
        alias: f"{info.name}:0" if info.name and ":" not in info.name else info.name
        for alias, info in sorted(infos.items())
    }


def _spec(info: Any, graph: Any, tensor: str) -> TensorSpec:
    if not tensor:
        return TensorSpec(None, None)
    dtype = DType.from_number(graph.get_tensor_by_name(tensor).dtype.as_datatype_enum)
    known = info.HasField("tensor_shape") and not info.tensor_shape.unknown_rank
    return TensorSpec(dtype, [dim.size for dim in info.tensor_shape.dim] if known else None)
