"""Names for the weights in `.keras` and `.weights.h5` files, which store only positions.

A group's path is made of attribute names and of class names with a counter. Layer names come from
the `name` attribute of each `vars` group or from the model's config, and weight names from the
order in which Keras's own layers create them. A weight of any other layer keeps its position.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from ...tensor import VariableInfo

# A name with ? is there only if the config's option of that name is not false.
_WEIGHTS = {
    r"(einsum_)?dense|conv(olution)?\dd(_transpose)?": "kernel bias?use_bias",
    r"depthwise_conv\dd": "kernel bias?use_bias",
    r"separable_conv\dd": "depthwise_kernel pointwise_kernel bias?use_bias",
    r"(reversible_)?embedding": "embeddings",
    r"batch_normalization": "gamma?scale beta?center moving_mean moving_variance",
    r"(layer|group)_normalization": "gamma?scale beta?center",
    r"rms_normalization": "scale",
    r"normalization": "mean variance count",
    r"p_re_lu": "alpha",
    r"(lstm|gru|simple_rnn|conv_lstm)_cell": "kernel recurrent_kernel bias?use_bias",
}
_RECURRENT = re.compile(r"lstm|gru|simple_rnn|conv_lstm")
_LAYER_LISTS = ("layers", "_layer_checkpoint_dependencies")
_COUNTER = re.compile(r"_\d+$")


@dataclass
class _Layer:
    name: str = ""
    kind: str = ""
    options: dict[str, Any] = field(default_factory=dict[str, Any])


def name_weights(
    infos: Sequence[VariableInfo], labels: Mapping[str, str], config: Any, metadata: Any
) -> None:
    """Set names and roles. `labels` has every group's `name` attribute, or an empty string."""
    layers: dict[str, _Layer] = {}
    _walk_config(config, "", layers)
    is_keras2 = str(_as_dict(metadata).get("keras_version")).startswith("2.")
    owned: dict[str, dict[int, VariableInfo]] = defaultdict(dict)
    for info in infos:
        if match := re.fullmatch(r"(?:(.*)/)?vars/([0-9]{1,9})", info.keys[0].replace("\\", "/")):
            owned[match[1] or ""][int(match[2])] = info
    for path, weights in owned.items():
        parts = path.split("/")
        scope, layer = _scope(parts, labels, layers, is_keras2)
        names = _weight_names(layer, len(weights), is_keras2)
        role = "weight"
        if "optimizer" in parts:
            role, names = "optimizer", ["iteration", "learning_rate"] if layer.name else []
        elif {"metrics", "_metrics"} & set(parts):
            role, names, scope = "other", [], path
        for position, info in weights.items():
            name = names[position] if position < len(names) else ""
            info.name = "/".join(filter(None, (scope, name or f"vars/{position}")))
            info.role = role


def _as_dict(value: object) -> dict[str, Any]:
    return cast(dict[str, Any], value) if isinstance(value, dict) else {}


def _snake(name: str) -> str:
    name = re.sub(r"(.)([A-Z][a-z]+)", r"\1_\2", re.sub(r"\W+", "", name))
    return re.sub(r"([a-z])([A-Z])", r"\1_\2", name).lower()


def _walk_config(entry: object, path: str, layers: dict[str, _Layer]) -> None:
    entry = _as_dict(entry)
    options, kind = _as_dict(entry.get("config")), _snake(str(entry.get("class_name", "")))
    if not kind:
        return
    layers[path] = _Layer(str(options.get("name", "")), kind, options)
    inside, uses = path and f"{path}/", Counter[str]()
    listed = options.get("layers")
    for child in cast(list[object], listed) if isinstance(listed, list) else ():
        group = _snake(str(_as_dict(child).get("class_name", "")))
        uses[group] += 1
        _walk_config(child, f"{inside}layers/{group}_{uses[group] - 1}".removesuffix("_0"), layers)
    if kind == "bidirectional":
        for side in ("forward", "backward"):
            config = options.get(f"{side}_layer") or options.get("layer")
            _walk_config(config, f"{inside}{side}_layer", layers)
            if (child := layers.get(f"{inside}{side}_layer")) and not child.name.startswith(side):
                child.name = f"{side}_{child.name}"
    else:
        for attribute in ("layer", "cell"):
            _walk_config(options.get(attribute), inside + attribute, layers)
    if recurrent := _RECURRENT.match(kind):
        cell = f"{recurrent[0]}_cell"
        layers.setdefault(f"{inside}cell", _Layer(cell, cell, options))


def _scope(
    parts: list[str], labels: Mapping[str, str], layers: Mapping[str, _Layer], is_keras2: bool
) -> tuple[str, _Layer]:
    """The names of the layers down to this group, and what is known of the last."""
    names: list[str] = []
    layer = _Layer()
    parts = parts if parts != [""] else []
    for depth in range(len(parts) + 1):
        inside, last = (
            "".join(f"{part}/" for part in parts[:depth]),
            parts[depth - 1] if depth else "",
        )
        if f"{inside}vars" not in labels:
            continue  # A list or a dict, not a layer.
        plain = ("layers" if part in _LAYER_LISTS else part for part in parts[:depth])
        known = layers.get("/".join(plain), _Layer())
        name = labels[f"{inside}vars"] or known.name
        is_listed = depth > 1 and parts[depth - 2] in _LAYER_LISTS
        layer = _Layer(name, known.kind or _kind(last, name, is_listed), known.options)
        # A functional model's layers are built before it exists, so it lends them no scope.
        is_functional = layer.kind == "functional" or f"{inside}layers/input_layer" in labels
        is_model = layer.kind in ("sequential", "functional") or not depth
        if depth == 0 and parts[:1] == ["optimizer"]:
            continue
        if not (is_functional and layer.kind != "sequential") and not (is_keras2 and is_model):
            names.append(name or last)
    return "/".join(filter(None, names)), layer


def _kind(group: str, name: str, is_listed: bool) -> str:
    """A layer's class, from its group, from an attribute of Keras's own, or from a default name."""
    if is_listed:
        return _COUNTER.sub("", group)
    if re.fullmatch(r"_?(query|key|value|output)_dense", group):
        return "einsum_dense"
    return _COUNTER.sub("", name)


def _weight_names(layer: _Layer, count: int, is_keras2: bool) -> list[str]:
    """The names of a layer's `count` weights. An empty one cannot be told."""
    row = next((row for kinds, row in _WEIGHTS.items() if re.fullmatch(kinds, layer.kind)), "")
    if is_keras2 and layer.kind.startswith("depthwise"):
        row = f"depthwise_{row}"
    entries = [entry.partition("?") for entry in row.split()]
    entries = [entry for entry in entries if layer.options.get(entry[2]) is not False]
    required = [name for name, optional, _ in entries if not optional]
    if count in (len(entries), len(required)):
        return required if count == len(required) else [name for name, _, _ in entries]
    # Of gamma and beta, one is there, and only a config could say which.
    return ["", *required] if count == len(required) + 1 < len(entries) else []
