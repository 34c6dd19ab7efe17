"""The names of the weights of Keras's own layers, which its files keep only by position."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from ...tensor import VariableInfo

# Each line is one way in which a class saves. A name with ? is there unless the config's option of
# that name is false. A name with : has that dtype, and any other is a float.
_FLOAT8 = (
    "inputs_scale inputs_amax_history kernel_scale kernel_amax_history "
    "outputs_grad_scale outputs_grad_amax_history"
)
_LAYOUTS = {
    r"(einsum_)?dense": (
        "kernel bias?use_bias",
        "kernel:int8 bias?use_bias kernel_scale",
        "kernel:int8 bias?use_bias kernel_scale zero_point:any g_idx:any",
        f"kernel bias?use_bias {_FLOAT8}",
    ),
    r"conv(olution)?\dd(_transpose)?|depthwise_conv\dd": ("kernel bias?use_bias",),
    r"separable_conv\dd": ("depthwise_kernel pointwise_kernel bias?use_bias",),
    r"(reversible_)?embedding": (
        "embeddings",
        "embeddings:int8 embeddings_scale",
        "embeddings:int8 embeddings_scale embeddings_zero:any g_idx:any",
    ),
    r"batch_normalization": ("gamma?scale beta?center moving_mean moving_variance",),
    r"(layer|group)_normalization": ("gamma?scale beta?center",),
    r"rms_normalization": ("scale",),
    r"normalization": ("mean variance count:any",),
    r"p_re_lu": ("alpha",),
    r"(lstm|gru|simple_rnn|conv_lstm)_cell": ("kernel recurrent_kernel bias?use_bias",),
}
_ENTRY = re.compile(r"(?P<name>\w+)(:(?P<dtype>\w+))?(\?(?P<option>\w+))?")

CLASSES_WITH_WEIGHTS = "|".join(_LAYOUTS)


def weight_names(
    kind: str, options: Mapping[str, Any], weights: Sequence[VariableInfo]
) -> list[str]:
    """A name for each weight of a layer of class `kind`, or "" where there could be two or none."""
    readings = [
        names for names in _readings(kind, options, weights) if _shapes_fit(kind, names, weights)
    ]
    if not readings:
        return [""] * len(weights)
    return [names[0] if len(set(names)) == 1 else "" for names in zip(*readings, strict=True)]


def _readings(
    kind: str, options: Mapping[str, Any], weights: Sequence[VariableInfo]
) -> Iterator[list[str]]:
    layouts = next((rows for kinds, rows in _LAYOUTS.items() if re.fullmatch(kinds, kind)), ())
    if kind == "reversible_embedding" and options.get("tie_weights") is False:
        layouts = ("embeddings reverse_embeddings",)
    for layout in layouts:
        entries = list(_ENTRY.finditer(layout))
        for present in product(*(_presence(entry["option"], options) for entry in entries)):
            kept = [entry for entry, is_there in zip(entries, present, strict=True) if is_there]
            if len(kept) == len(weights) and all(map(_has_dtype, kept, weights)):
                yield [entry["name"] for entry in kept]


def _presence(option: str | None, options: Mapping[str, Any]) -> tuple[bool, ...]:
    if option is None:
        return (True,)
    if option in options and not options.get("rms_scaling"):  # That one overrules the others.
        return (bool(options[option]),)
    return (True, False)


def _has_dtype(entry: re.Match[str], weight: VariableInfo) -> bool:
    if entry["dtype"] is None:
        return weight.dtype.kind == "float"
    return entry["dtype"] in ("any", weight.dtype.name)


def _shapes_fit(kind: str, names: list[str], weights: Sequence[VariableInfo]) -> bool:
    """Whether Keras's class could have made these. A custom class of the same name seldom could."""
    shapes = {name: weight.shape for name, weight in zip(names, weights, strict=True)}
    if kind.endswith("normalization"):
        return len({shape for name, shape in shapes.items() if name != "count"}) == 1
    if kind.endswith("embedding"):
        return len(shapes["embeddings"]) == 2
    if kind == "dense":
        kernel = shapes["kernel"]
        is_packed = weights[0].dtype.kind != "float"  # Two int4 values may share a byte.
        return len(kernel) == 2 and (is_packed or shapes.get("bias", kernel[1:]) == kernel[1:])
    if kind.endswith("_cell"):
        kernel = shapes["kernel"]
        return len(kernel) >= 2 and all(shape[-1:] == kernel[-1:] for shape in shapes.values())
    if "conv" in kind:
        return len(weights[0].shape) >= 3 and len(shapes.get("bias", (0,))) == 1
    return True
