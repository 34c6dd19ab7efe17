"""Variables and signatures as plain data, the same in the store's catalog and over HTTP."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from .dtypes import DType
from .spec import Signature, TensorSpec
from .variables import Quantization, VariableInfo

Json = dict[str, Any]


def info_to_json(info: VariableInfo) -> Json:
    """Everything but the name."""
    return {
        "keys": info.keys,
        "dtype": info.dtype.name,
        "shape": info.shape,
        "declared_shape": info.declared_shape,
        "role": info.role,
        "in_graph": info.in_graph,
        "read_only": info.read_only,
        "quantization": info.quantization and asdict(info.quantization),
    }


def info_from_json(name: str, fields: Json) -> VariableInfo:
    declared, q = fields["declared_shape"], fields["quantization"]
    return VariableInfo(
        name,
        tuple(fields["keys"]),
        DType.of(fields["dtype"]),
        tuple(fields["shape"]),
        None if declared is None else tuple(declared),
        fields["role"],
        fields["in_graph"],
        fields["read_only"],
        q and Quantization(tuple(q["scale"]), tuple(q["zero_point"]), q["axis"]),
    )


def spec_to_json(spec: TensorSpec) -> Json:
    return {"dtype": spec.dtype and spec.dtype.name, "shape": spec.shape}


def signatures_to_json(signatures: Mapping[str, Signature]) -> Json:
    def specs(tensors: Mapping[str, TensorSpec]) -> Json:
        return {alias: spec_to_json(spec) for alias, spec in tensors.items()}

    return {
        name: {"method": s.method, "inputs": specs(s.inputs), "outputs": specs(s.outputs)}
        for name, s in signatures.items()
    }


def signatures_from_json(fields: Json) -> dict[str, Signature]:
    def specs(tensors: Json) -> dict[str, TensorSpec]:
        return {alias: TensorSpec(s["dtype"], s["shape"]) for alias, s in tensors.items()}

    return {
        name: Signature(s["method"], specs(s["inputs"]), specs(s["outputs"]))
        for name, s in fields.items()
    }
