"""A SavedModel's graph, read and checked before TensorFlow runs any of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from google.protobuf import text_format

from ..loader.files import contents, is_inside
from ..loader.tensorflow.restore_op import RestoreTarget, node_name, restore_targets
from ..loader.tensorflow.saved_model import graph_file
from ..tensor import (
    DType,
    InvalidArgumentError,
    MismatchError,
    PermissionDeniedError,
    Source,
    TensorSpec,
)
from ..tensor.dtypes import Array
from ..tensor.values import to_array
from ._effects import Effects, GraphEffects
from ._tensorflow import lacks, tensorflow

Tensors = dict[str, Array]

_UNKNOWN_NAMED = 20
_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")


@dataclass(frozen=True, eq=False)
class Entry:
    """A signature, ready to run: specs and tensor names by alias, and the variables it writes.

    `writes` maps each such variable's name to the nodes that the signature writes it through.
    `refusal` says why it cannot run, if it cannot.
    """

    name: str
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    feeds: Mapping[str, str]
    fetches: Mapping[str, str]
    writes: Mapping[str, list[RestoreTarget]]
    may_linger: bool
    refusal: str | None

    @cached_property
    def has_batch_axis(self) -> bool:
        """Whether every tensor leaves the size of its first axis open."""
        shapes = [spec.shape for spec in (*self.inputs.values(), *self.outputs.values())]
        return bool(self.inputs) and all(s is None or s[:1] == (None,) for s in shapes)

    def accept(self, values: Mapping[str, Any], *, strict: bool = False) -> Tensors:
        """Arrays from arrays or JSON values, or one error that names every input at fault.

        Unless `strict`, trailing axes of size 1 may be left out, as TensorFlow Serving's clients
        are used to: its own tutorial sends `[1.0, 2.0, 5.0]` for a shape of `[?, 1]`.
        """
        inputs: Tensors = {}
        problems: list[tuple[str, str]] = []
        for alias, spec in self.inputs.items():
            try:
                if alias not in values:
                    raise InvalidArgumentError(f"this input is missing; send it as {spec}")
                value = inputs[alias] = to_array(values[alias], spec.dtype)
            except InvalidArgumentError as error:
                problems.append((alias, str(error)))
                continue
            if spec.shape and value.ndim and not strict and set(spec.shape[value.ndim :]) == {1}:
                spec = TensorSpec(spec.dtype, spec.shape[: value.ndim])
            problems += ((alias, p) for p in spec.mismatches(DType.of(value.dtype), value.shape))
        if unknown := sorted(values.keys() - self.inputs.keys()):
            takes = ", ".join(map(repr, self.inputs)) or "none"
            text = f"signature {self.name!r} has no such input; it takes {takes}"
            problems += ((alias[:200], text) for alias in unknown[:_UNKNOWN_NAMED])
        if problems:
            raise MismatchError.of(problems)
        return inputs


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

    def entries(self, graph: Any) -> dict[str, Entry]:
        """The signatures, given the imported `tf.Graph`, which knows what old ones leave out."""
        return {name: self._entry(name, graph, self.effects[name]) for name in self.signatures}

    def _entry(self, name: str, graph: Any, effects: Effects) -> Entry:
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
        return Entry(name, inputs, outputs, feeds, fetches, writes, effects.may_linger, refusal)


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
