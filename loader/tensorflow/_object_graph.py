"""The object graph of a TF2 checkpoint: which keys are variables, their names and their roles."""

from collections.abc import Collection, Iterable

from ...tensor import DataLossError
from ...tensor.variables import Role
from .schema import Message, parse

VALUE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"

_STEP_COUNTERS = {"iter", "iterations", "_iterations"}
_LEARNING_RATES = {"learning_rate", "_learning_rate"}
_METRIC_LISTS = ("metrics", "_metrics")


def object_path(key: str) -> str:
    return key.removesuffix(VALUE_SUFFIX)


class ObjectGraph:
    """Nodes are numbers. `keys` and `names` have an item for each node that is a variable."""

    def __init__(self, data: bytes, where: str) -> None:
        nodes = parse("TrackableObjectGraph", data, f"the object graph in {where}").nodes
        self.keys: dict[int, str] = {}
        self.names: dict[int, str] = {}
        self._children: dict[int, dict[str, int]] = {}
        self._slots: dict[int, list[int]] = {}
        for number, node in enumerate(nodes):
            for attribute in node.attributes:
                if attribute.name == "VARIABLE_VALUE":
                    self.keys[number] = attribute.checkpoint_key
                    self.names[number] = attribute.full_name
            if children := node.children:
                self._children[number] = {child.local_name: child.node_id for child in children}
            if slots := node.slot_variables:
                self._slots[number] = [slot.slot_variable_node_id for slot in slots]
        if len(set(self.keys.values())) < len(self.keys):
            raise DataLossError(f"the object graph in {where} is damaged: variables share a key")

    def members(self, attribute: str) -> set[int]:
        """The items of the list that the root holds as `attribute`."""
        holder = self._children.get(0, {}).get(attribute, -1)
        return set(self._children.get(holder, {}).values())

    def roles(self, saved: Iterable[Message] = ()) -> dict[int, Role]:
        """The roles other than weight. `saved` are a SavedModel's nodes, which know their kinds."""
        optimizers, metrics = set(self._slots), set[int]()
        for number, node in enumerate(saved):
            if (kind := node.user_object.identifier) == "optimizer":
                optimizers.add(number)
            elif kind == "_tf_keras_metric":
                metrics.add(number)
        for number, children in self._children.items():
            edges = children.keys()
            if (edges & _STEP_COUNTERS and edges & _LEARNING_RATES) or "beta1_power" in edges:
                optimizers.add(number)
            for edge in edges & _METRIC_LISTS:
                metrics.update(self._children.get(children[edge], {}).values())
            if "optimizer" in edges and children["optimizer"] not in self.keys:
                optimizers.add(children["optimizer"])
        optimizers.discard(0)
        metrics -= self.keys.keys()

        # An optimizer also points at the weights that it trains, and a model at its metrics' state.
        model = self._reach([0], optimizers | metrics)
        trained = self._reach(
            (c for o in optimizers if (c := self._children.get(o, {}).get("_trainable_variables"))),
            (),
        )
        roles: dict[int, Role] = {}
        for role, holders in (("other", metrics), ("optimizer", optimizers)):
            owned = self._reach(holders, ()) - model - trained
            owned.update(c for holder in holders for c in self._children.get(holder, {}).values())
            roles |= dict.fromkeys(owned, "other" if role == "other" else "optimizer")
        roles |= {slot: "optimizer" for slots in self._slots.values() for slot in slots}
        for children in self._children.values():
            if "save_counter" in children:
                roles[children["save_counter"]] = "other"
        return roles

    def _reach(self, starts: Iterable[int], avoiding: Collection[int]) -> set[int]:
        found = set(starts)
        pending = list(found)
        while pending:
            for child in self._children.get(pending.pop(), {}).values():
                if child not in found and child not in avoiding:
                    found.add(child)
                    pending.append(child)
        return found
