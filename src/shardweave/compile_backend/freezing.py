"""Inference with everything that depends on weights alone computed once."""

import copy
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch
from torch import Tensor, fx

from shardweave import _torch
from shardweave.compile_backend import operators, reading


def _extract(
    module: fx.GraphModule, inputs: Sequence[fx.Node], outputs: Any, skipped: Set[fx.Node]
) -> fx.GraphModule:
    graph = fx.Graph()
    made = {}
    for node in inputs:
        made[node] = graph.placeholder(node.name)
        made[node].meta = copy.copy(node.meta)
    for node in module.graph.nodes:
        if node not in made and node not in skipped and node.op not in ("placeholder", "output"):
            made[node] = graph.node_copy(node, made.__getitem__)
    graph.output(fx.node.map_arg(outputs, made.__getitem__))
    return fx.GraphModule(module, graph)


class Frozen:
    """Weights are compared by value on every call: edits through `.data` leave no other trace."""

    def __init__(
        self,
        module: fx.GraphModule,
        constant_positions: Set[int],
        compile_rest: Callable[[fx.GraphModule], Any],
        passes: Callable[[str, fx.Graph], None],
    ) -> None:
        graph = module.graph
        inputs, output = graph.find_nodes(op="placeholder"), graph.find_nodes(op="output")[0]
        found, edited = reading.collectives(graph), reading.edited_inputs(graph)
        gathers = {
            node
            for each in found
            if each.kind == operators.GATHER
            for node in (each.start, each.wait)
        }
        weights = {inputs[at] for at in constant_positions} - edited
        # What is returned is the caller's to edit, so it and all it is a view of are made afresh.
        returned = set(output.all_input_nodes)
        for node in reversed(graph.nodes):
            if node in returned and (reading.is_light(node) or node in gathers):
                returned.update(node.all_input_nodes)
        folded: set[fx.Node] = set()
        for node in graph.nodes:
            sources = node.all_input_nodes
            is_pure = node in gathers or reading.is_light(node) or _is_deterministic(node)
            if (
                is_pure
                and sources
                and node not in returned
                and all(s in weights or s in folded for s in sources)
            ):
                folded.add(node)
        kept = [
            node for node in graph.nodes if node in folded and not folded.issuperset(node.users)
        ]
        self._watched = [at for at, node in enumerate(inputs) if not folded.isdisjoint(node.users)]
        self._groups = list(
            dict.fromkeys(
                (each.group, each.result.device) for each in found if each.start in folded
            )
        )
        once = _extract(
            module, [inputs[at] for at in self._watched], kept, set(graph.nodes) - folded
        )
        passes("inference", once.graph)
        once.recompile()
        self._fold = once.forward
        self._rest = compile_rest(_extract(module, [*inputs, *kept], output.args[0], folded))
        self._seen: list[Tensor] | None = None
        self._constants: list[Tensor] = []

    def __call__(self, arguments: list[Any]) -> Any:
        weights = [arguments[at] for at in self._watched]
        changed = self._seen is None or not all(map(_same_bits, weights, self._seen))
        # An edit may touch one rank's shard only. Twice round carries the news across two axes.
        for group, device in self._groups * min(len(self._groups), 2):
            vote = torch.tensor([float(changed)], device=device)
            changed = bool(
                operators.communicator_of(group, device)
                .all_reduce([vote], "frozen weights")
                .wait()[0]
            )
        if changed:
            self._constants = []
            self._seen = [weight.clone() for weight in weights]
            self._constants = list(self._fold(*self._seen))
        return self._rest([*arguments, *self._constants])


def _is_deterministic(node: fx.Node) -> bool:
    target = node.target
    if not isinstance(target, _torch.OpOverload) or target.namespace not in ("aten", "prims"):
        return False
    is_random = torch.Tag.nondeterministic_seeded in target.tags
    return isinstance(node.meta.get("val"), Tensor) and not is_random and not node.is_impure()


def _same_bits(now: Tensor, before: Tensor) -> bool:
    as_integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}.get(
        now.element_size(), now.dtype
    )
    return now.dtype == before.dtype and torch.equal(
        now.view(as_integers), before.view(as_integers)
    )
