"""Chooses which parameters are cut, and how. It is done once, as they are stored that way.

A weight joins two axes. One is shared by nearly all weights: the width of the model. The other is
its own, or that of a few neighbours: heads, hidden units or the vocabulary. That one is cut, in every
parameter that has it, so that what one product splits the next one sums.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from shardweave.axes.building import is_view, operands_of
from shardweave.axes.factors import Axes, Axis, size_of
from shardweave.axes.operators import Rules
from shardweave.ir import GraphInput, Node, Value, aten
from shardweave.state.cuts import Along, Cut, Run
from shardweave.state.parameter import Parameter

# With this many items for each rank, one more or less does not matter.
_MANY = 4
# A weight this much smaller than most, such as an adapter, follows others but never leads.
_SMALL = 16


class _Option(NamedTuple):
    """How a dimension could be cut, and the factors on which that falls."""

    runs: list[Run]
    factors: set[Axis]


def choose(nodes: Sequence[Node], rules: Rules, ranks: int) -> dict[str, Along]:
    """By the name of the parameter. `nodes` are flat."""
    forward = [node for node in nodes if node.task.kind == "F"]
    axes = Axes(forward, rules)
    values = dict.fromkeys(value for node in forward for value in operands_of(node))
    parameters = {
        value.source: axes[value]
        for value in values
        if isinstance(value.source, Parameter) and value.source.can_be_cut
    }
    inputs = (axes[value] for value in values if isinstance(value.source, GraphInput))
    # What is cut would have to be gathered again if it were as wide as the data.
    whole = {axis.root() for dims in inputs for axis in dims[1:]}
    weights = [weight for weight in _weights(forward, rules) if weight in parameters]
    sharers = Counter(
        factor
        for weight in weights
        for factor in {each for axis in parameters[weight] for each in axis.descendants()}
    )
    chosen: set[Axis] = set()
    for weight in _leaders(weights):
        _lead(parameters[weight], ranks, sharers, chosen, whole)
    cuts: dict[str, Along] = {}
    for parameter, dims in parameters.items():
        for dim, axis in enumerate(dims):
            if (option := _option(axis, ranks)) and option.factors <= chosen:
                cuts.setdefault(parameter.name, Along(dim, Cut.of(option.runs, ranks)))
    return dict(sorted(cuts.items()))


def _weights(nodes: Sequence[Node], rules: Rules) -> list[Parameter]:
    """The parameters that products multiply by, and the tables of embeddings."""
    found: dict[Parameter, None] = {}
    for node in nodes:
        if node.is_heavy and rules[node]:
            for value in map(_origin, operands_of(node)):
                if isinstance(value.source, Parameter) and len(value.meta.shape) > 1:
                    found[value.source] = None
    return list(found)


def _origin(value: Value) -> Value:
    while value.node and (is_view(value.node) or value.node.op is aten._to_copy.default):
        (value,) = operands_of(value.node)
    return value


def _leaders(weights: Sequence[Parameter]) -> list[Parameter]:
    """The largest first, in an order that no trace changes."""
    ordered = sorted(weights, key=lambda weight: (-math.prod(weight.shape), weight.name))
    usual = math.prod(ordered[len(ordered) // 4].shape) if ordered else 0
    return [weight for weight in ordered if math.prod(weight.shape) * _SMALL >= usual]


def _lead(
    dims: Sequence[Axis], ranks: int, sharers: Counter[Axis], chosen: set[Axis], whole: set[Axis]
) -> None:
    """Add one of a weight's axes to `chosen` if it can be, and then its others to `whole`."""
    parts = [set(axis.descendants()) for axis in dims]
    options = [_option(axis, ranks) for axis in dims]

    def preference(dim: int) -> tuple[bool, bool, int]:
        factors = option.factors if (option := options[dim]) else {dims[dim].root()}
        return not factors <= chosen, bool(factors & whole), max(map(sharers.__getitem__, factors))

    divisible = [dim for dim, axis in enumerate(dims) if not axis.root().is_indivisible]
    best = min(divisible, key=preference, default=0)
    option = options[best]
    others = set().union(*(each for dim, each in enumerate(parts) if dim != best))
    if option is None or option.factors & (whole | others):
        return
    chosen |= option.factors
    own = {factor for axis in option.factors for factor in axis.descendants()}
    leaves = {
        axis for axis in parts[best] - own if not (axis.factors or own & set(axis.descendants()))
    }
    whole |= (others | leaves) - chosen


def _option(axis: Axis, ranks: int, inner: int = 1) -> _Option | None:
    """The outermost factors that can be dealt out. `inner` values follow each item of the axis."""
    factors = axis.prime_factors()
    first = next((at for at, factor in enumerate(factors) if not factor.is_indivisible), None)
    if first is None:
        return None
    outer = size_of(factors[:first])
    if factors[first].stretches:
        inner *= size_of(factors[first + 1 :])
        options = [_option(stretch, ranks, inner) for stretch in factors[first].stretches]
        found = [option for option in options if option]
        if len(found) < len(options):
            return None
        runs = [run for option in found for run in option.runs]
        return _Option(runs * outer, set().union(*(option.factors for option in found)))
    # The last of several factors is the size of a head, whose values belong together.
    end, limit = first + 1, len(factors) - (inner == 1)
    while end < limit and not (factors[end].is_indivisible or factors[end].stretches):
        end += 1
    count = size_of(factors[first:end])
    if count % ranks and count < _MANY * ranks:
        return None
    return _Option([Run(outer, count, inner * size_of(factors[end:]))], set(factors[first:end]))
