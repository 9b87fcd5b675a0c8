"""Inference with everything that depends on weights alone computed once."""

import copy
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from shardweave import _torch
from shardweave.compile_backend import operators, reading

_INTEGERS_BY_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Group(NamedTuple):
    """A process group over which frozen weights are gathered."""

    name: str
    device: torch.device


def _extract(
    module: fx.GraphModule,
    inputs: Sequence[fx.Node],
    outputs: fx.node.Argument,
    skipped: Set[fx.Node],
) -> fx.GraphModule:
    """A copy of the graph from `inputs` to `outputs`, without the nodes in `skipped`."""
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


def _foldable(
    graph: fx.Graph, weights: Set[fx.Node], collectives: Sequence[reading.Collective]
) -> set[fx.Node]:
    """The nodes whose values depend on `weights` alone, and can be kept between calls."""
    gathers: set[fx.Node] = set()
    for each in collectives:
        if each.kind == operators.GATHER:
            gathers.update((each.start, each.wait))
    # The caller may edit what is returned, so it and all that it is a view of are made afresh.
    returned = set(graph.find_nodes(op="output")[0].all_input_nodes)
    for node in reversed(graph.nodes):
        if node in returned and (reading.is_light(node) or node in gathers):
            returned.update(node.all_input_nodes)
    folded: set[fx.Node] = set()
    for node in graph.nodes:
        sources = node.all_input_nodes
        if not sources or node in returned:
            continue
        is_pure = node in gathers or reading.is_light(node) or _is_deterministic(node)
        if is_pure and all(source in weights or source in folded for source in sources):
            folded.add(node)
    return folded


class Frozen:
    """An inference graph in two parts: what depends on weights alone, and the compiled rest.

    The first part runs again, on all ranks, when a weight has changed on any. Weights are compared
    by value on every call, since an edit through `.data` leaves no other trace.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        constant_positions: Set[int],
        compile_rest: _torch.Compiler,
        passes: Callable[[str, fx.Graph], None],
    ) -> None:
        graph = module.graph
        inputs, output = graph.find_nodes(op="placeholder"), graph.find_nodes(op="output")[0]
        found = reading.collectives(graph)
        weights = {inputs[at] for at in constant_positions} - reading.edited_inputs(graph)
        folded = _foldable(graph, weights, found)
        constants = [
            node for node in graph.nodes if node in folded and not folded.issuperset(node.users)
        ]
        # The positions of the arguments that the first part reads.
        self._watched = [at for at, node in enumerate(inputs) if not folded.isdisjoint(node.users)]
        groups = [_Group(each.group, each.result.device) for each in found if each.start in folded]
        self._groups = list(dict.fromkeys(groups))
        watched = [inputs[at] for at in self._watched]
        once = _extract(module, watched, constants, set(graph.nodes) - folded)
        passes("inference", once.graph)
        once.recompile()
        self._fold = once.forward
        self._rest = compile_rest(_extract(module, [*inputs, *constants], output.args[0], folded))
        self._seen: list[Tensor] | None = None  # Copies of the weights that made `_constants`.
        self._constants: list[Tensor] = []

    def __call__(self, arguments: list[Any]) -> object:
        weights = [arguments[at] for at in self._watched]
        changed = self._seen is None or not all(map(_same_bits, weights, self._seen))
        if self._on_any_rank(changed):
            self._constants = []  # Freed before their successors are made.
            self._seen = [weight.clone() for weight in weights]
            self._constants = list(self._fold(*self._seen))
        return self._rest([*arguments, *self._constants])

    def _on_any_rank(self, changed: bool) -> bool:
        """An edit may touch one rank's shard only. It takes two rounds to cross two mesh axes."""
        rounds = 2 if len(self._groups) > 1 else 1
        for _ in range(rounds):
            for group in self._groups:
                communicator = operators.communicator_of(group.name, group.device)
                votes = torch.tensor([float(changed)], device=group.device)
                communicator.all_reduce([votes], "frozen weights").wait()
                changed = bool(votes)
        return changed


def _is_deterministic(node: fx.Node) -> bool:
    target = node.target
    if not isinstance(target, _torch.OpOverload) or target.namespace not in ("aten", "prims"):
        return False
    is_random = torch.Tag.nondeterministic_seeded in target.tags
    return isinstance(node.meta.get("val"), Tensor) and not is_random and not node.is_impure()


def _same_bits(now: Tensor, before: Tensor) -> bool:
    """Unlike `torch.equal` on floats, it finds a NaN equal to itself."""
    if now.dtype != before.dtype:
        return False
    as_integers = _INTEGERS_BY_SIZE.get(now.element_size(), now.dtype)
    return torch.equal(now.view(as_integers), before.view(as_integers))
