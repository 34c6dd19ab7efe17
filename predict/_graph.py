"""A SavedModel's graph, read and checked before TensorFlow runs any of it."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import text_format

from ..loader.files import contents, is_inside
from ..loader.tensorflow.restore_op import node_name, restore_targets
from ..loader.tensorflow.saved_model import graph_file
from ..tensor import (
    DType,
    InvalidArgumentError,
    PermissionDeniedError,
    Source,
    TensorSpec,
)
from ._effects import Effects, GraphEffects
from ._signature import LoadedSignature
from ._tensorflow import lacks, tensorflow

_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")


class Graph:
    """The meta graph of `source`. With `screen`, ops that leave the process are refused.

    `targets` are the nodes of each variable that the graph restores. `assets` maps a tensor to
    the file whose path it is fed while loading.
    """

    def __init__(self, source: Source, *, screen: bool) -> None:
        self.meta = _meta_graph(source)
        self.assets = _assets(self.meta)
        self.init_ops = _init_ops(self.meta)
        by_key = restore_targets(self.meta)
        self.targets = {
            info.name: list(targets.values())
            for info in source.variables.values()
            if (targets := {t.node: t for key in info.keys for t in by_key.get(key, ())})
        }
        self.signatures = {
            name: signature
            for name, signature in sorted(self.meta.signature_def.items())
            if not name.startswith("__saved_model_")
        }
        saver = self.meta.saver_def
        walker = GraphEffects(self.meta.graph_def, set(map(node_name, self.assets)))
        self.effects = {
            name: walker.of(_tensors(s.outputs).values(), _tensors(s.inputs).values())
            for name, s in self.signatures.items()
        }
        total = walker.of(
            [saver.restore_op_name, *self.init_ops],
            [saver.filename_tensor_name, *self.assets],
            loading=True,
        )
        for effects in self.effects.values():
            total.merge(effects)
        if missing := walker.missing(total.ops):
            raise lacks(missing)
        if screen and (unsafe := sorted(total.unsafe)):
            raise PermissionDeniedError(
                f"the uploaded graph has ops that touch files or run Python: {', '.join(unsafe)}. "
                "If you trust it, start the server with --allow-unsafe-ops",
                ({"op": op} for op in unsafe),
            )

    def loaded_signatures(self, graph: Any) -> dict[str, LoadedSignature]:
        """The signatures, given the imported `tf.Graph`, which knows what old ones leave out."""
        return {name: self._loaded(name, graph, self.effects[name]) for name in self.signatures}

    def _loaded(self, name: str, graph: Any, effects: Effects) -> LoadedSignature:
        signature = self.signatures[name]
        feeds, fetches = _tensors(signature.inputs), _tensors(signature.outputs)
        inputs = {a: _spec(signature.inputs[a], graph, tensor) for a, tensor in feeds.items()}
        outputs = {a: _spec(signature.outputs[a], graph, tensor) for a, tensor in fetches.items()}
        writes = {
            variable: [t for t in targets if t.slice or t.node in effects.variables]
            for variable, targets in self.targets.items()
            if any(target.node in effects.variables for target in targets)
        }
        stored = {target.node for targets in writes.values() for target in targets}
        specs = {**inputs, **outputs}
        odd = [a for a, spec in specs.items() if not spec.dtype or spec.dtype.kind == "opaque"]
        refusal = None
        if unstored := sorted((effects.variables - stored) | effects.tables):
            refusal = (
                f"it changes {', '.join(map(repr, unstored))}, which is no stored variable, so "
                "its answers would belong to no revision"
            )
        elif odd:
            refusal = f"{odd[0]!r} is no dense tensor; export the signature with dense ones"
        return LoadedSignature(
            name, inputs, outputs, feeds, fetches, writes, effects.may_linger, refusal
        )


def _meta_graph(source: Source) -> Any:
    name = str(graph_file(source))
    model = tensorflow("core.protobuf.saved_model_pb2").SavedModel()
    data = bytes(contents(source.attachments[name]))
    if name.endswith("txt"):
        text_format.Parse(data, model)
    else:
        model.ParseFromString(data)
    return next(g for g in model.meta_graphs if set(g.meta_info_def.tags) == set(source.tags))


def _assets(meta: Any) -> dict[str, str]:
    assets = list(meta.asset_file_def)
    if not assets and "saved_model_assets" in meta.collection_def:
        parse = tensorflow("core.protobuf.meta_graph_pb2").AssetFileDef.FromString
        assets = [parse(a.value) for a in meta.collection_def["saved_model_assets"].any_list.value]
    for asset in assets:
        if not is_inside(asset.filename):
            raise InvalidArgumentError(f"the asset {asset.filename!r} is outside the model")
    return {asset.tensor_info.name: asset.filename for asset in assets}


def _init_ops(meta: Any) -> list[str]:
    if _INIT_SIGNATURE in meta.signature_def:
        return [info.name for info in meta.signature_def[_INIT_SIGNATURE].outputs.values()]
    found = (meta.collection_def[key] for key in _INIT_COLLECTIONS if key in meta.collection_def)
    return next((list(collection.node_list.value) for collection in found), list[str]())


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
