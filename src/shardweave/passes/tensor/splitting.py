"""Rewrites a graph for one tensor rank, node by node, starting from the cuts of its parameters.

Each node runs on parts if its rule allows what its operands bring, and otherwise whole. Every choice
follows from the unsplit graph, so all ranks make the same.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from shardweave.axes.building import is_view, operands_of, shape_of
from shardweave.axes.expansions import expand
from shardweave.axes.flat import FlatGraph
from shardweave.axes.operators import Rules
from shardweave.axes.rules import PARTIAL, Attention, Holding, Rule, Splitting, Stretches, is_one
from shardweave.ir import GradientTerm, GraphOutput, Node, Ref, TensorMeta, Value, aten
from shardweave.passes.tensor.holdings import Cause, Held, Holdings
from shardweave.passes.tensor.report import Findings
from shardweave.state.cuts import Along, Cut, size_key
from shardweave.state.parameter import Parameter


class Splitter:
    """Edits a flat graph. Afterwards `findings` has what the plan should mention."""

    def __init__(
        self, flat: FlatGraph, rules: Rules, cuts: Mapping[str, Along], rank: int, ranks: int
    ) -> None:
        self._builder, self._rules, self._cuts, self._ranks = flat.builder, rules, cuts, ranks
        self._readers = flat.needed_readers()
        self._holdings = Holdings(flat, rules, self._readers, rank, ranks)
        self._wanted = dict(self._wishes(flat.outputs))
        self.findings = Findings({}, [], [])
        self._sliced: dict[object, Along] = {}  # How fused tensors were cut, by their shape.
        for value in self._readers:
            if isinstance(value.source, Parameter) and (along := cuts.get(value.source.name)):
                shape, meta = along.shape_on(shape_of(value), rank), value.meta
                part = self._builder.value(TensorMeta.contiguous(shape, meta.dtype, meta.device))
                part.source = value.source
                self._holdings.define(value, Held(along, Cause.WEIGHT), part)
        for node in flat.nodes:
            self._place(node)
        flat.outputs = list(map(self._output, flat.outputs))
        flat.nodes = self._builder.take()

    def _wishes(self, outputs: Sequence[GraphOutput]) -> Iterator[tuple[Value, Along]]:
        """The gradient of a cut parameter is best made in parts from the start."""
        for term in outputs:
            along = self._cuts.get(term.parameter.name) if isinstance(term, GradientTerm) else None
            value = term.operands[0].value
            while along and value.node:
                if not (is_view(value.node) or value.node.op is aten._to_copy.default):
                    yield value, along
                    break
                rule = self._rules[value.node]
                how = rule and rule.split({1: along})
                along, value = how.operands[0] if how else None, operands_of(value.node)[0]

    def _output(self, output: GraphOutput) -> GraphOutput:
        """A whole parameter's gradient is summed over the ranks when it is reduced."""
        holding: Holding = None
        if isinstance(output, GradientTerm):
            holding = self._cuts.get(output.parameter.name, PARTIAL)
        maker = output.operands[0].value.node
        self._builder.at(output.task, maker.origin if maker else self._builder.origin)
        forms = (self._holdings.form(ref.value, holding) for ref in output.operands)
        return replace(output, operands=tuple(map(Ref.to, forms)))

    def _place(self, node: Node) -> None:
        self._builder.at(node.task, node.origin)
        rule = self._rules[node]
        if is_view(node):
            self._note_slice(node, rule)
            return
        held = list(map(self._holdings.held, operands_of(node)))
        cuts = self._cuts_that_count(node, held)
        sums = [position for position, each in enumerate(held) if each.holding == PARTIAL]
        if best := next(self._splittings(node, rule, held, cuts), None):
            self._run(node, *best)
            return
        if sums and not cuts and rule and self._run_on_terms(node, rule, sums):
            return
        is_stuck = bool(cuts) or (
            bool(sums) and node.op in (aten.addmm.default, aten.baddbmm.default)
        )
        if (is_stuck or isinstance(rule, Attention)) and self._expand(node, cuts):
            return
        if sums and not cuts and self._scatter(node, rule, sums[0]):
            self._place(node)
            return
        if not node.is_heavy and any(held[position].cause for position in cuts):
            self.findings.gathering.append(node)
        self._run_whole(node)

    def _run_whole(self, node: Node) -> None:
        operands = [self._holdings.form(value, None) for value in operands_of(node)]
        copy = self._builder.repeat(node, operands)
        for value, form in zip(node.results(), copy.results()):
            self._holdings.define(value, Held(), form)
        if node.is_heavy or node.opaque:
            self.findings.whole[copy] = node

    def _note_slice(self, node: Node, rule: Rule | None) -> None:
        if isinstance(rule, Stretches):
            along = self._holdings.held(operands_of(node)[0]).holding
            if isinstance(along, Along) and along.dim == rule.dim:
                self._sliced[tuple(map(size_key, rule.shapes[0]))] = along

    def _cuts_that_count(self, node: Node, held: Sequence[Held]) -> dict[int, Along]:
        """By position, the strongest first."""
        operands = operands_of(node)
        cuts = {at: each.holding for at, each in enumerate(held) if isinstance(each.holding, Along)}
        # Beside a split product, a small one is cheaper done twice than gathered afterwards.
        if node.is_heavy and all(
            held[at].cause is Cause.TOKENS and self._holdings.is_at_hand(operands[at])
            for at in cuts
        ):
            return {}
        return dict(sorted(cuts.items(), key=lambda item: -held[item[0]].cause))

    def _splittings(
        self, node: Node, rule: Rule | None, held: Sequence[Held], cuts: Mapping[int, Along]
    ) -> Iterator[tuple[Splitting, Cause]]:
        """The best first."""
        if rule is None:
            return
        result = rule.operand_count
        for index, value in enumerate(node.results()):
            if value in self._wanted and (how := rule.split({result + index: self._wanted[value]})):
                yield how, Cause.FEATURES
        if isinstance(rule, Stretches) and rule.long and cuts:
            fused = self._sliced.get(tuple(map(size_key, rule.shapes[result])))
            how = rule.split({result: fused}) if fused else None
            if how and all(how.operands[at] == along for at, along in cuts.items()):
                yield how, Cause.FEATURES
        strongest = max((held[position].cause for position in cuts), default=Cause.TOKENS)
        for position, along in cuts.items():
            cause = held[position].cause
            # Splitting by tokens instead would gather a weight, or all that was made from one.
            if (cause or not strongest) and (how := rule.split({position: along} | dict(cuts))):
                yield how, cause if len(held) == 1 else min(cause, Cause.FEATURES)
        if isinstance(rule, Attention):
            heads = rule.shapes[0][1]
            if how := rule.split({0: Along(1, Cut.plain(heads, self._ranks))}):
                yield how, Cause.FEATURES

    def _run(self, node: Node, how: Splitting, cause: Cause) -> None:
        forms = self._holdings.run(node, how)
        if node.is_heavy and cause is Cause.TOKENS:
            self.findings.by_tokens.append(node)
        for value, holding, form in zip(node.results(), how.results, forms, strict=True):
            self._holdings.define(value, Held(holding, cause), form)

    def _expand(self, node: Node, cuts: Mapping[int, Along]) -> bool:
        results = node.results()
        nodes = expand(self._builder, node)
        if nodes is None:
            return False
        # A gradient that comes whole, as one-hot targets do, is split like what it is that of.
        operands = operands_of(node)
        held = self._holdings.held
        for position, along in cuts.items():
            for value in operands:
                if _same_shape(value, operands[position]) and held(value).holding is None:
                    self._holdings.prefer(value, along, held(operands[position]).cause)
        for each in nodes:
            for value in each.results():
                if value not in results:
                    self._readers[value] = [one for one in nodes if value in operands_of(one)]
        for each in nodes:
            self._place(each)
        return True

    def _run_on_terms(self, node: Node, rule: Rule, sums: Sequence[int]) -> bool:
        """Sum later, if the node is linear. Then the terms of several sums can be added first."""
        operands = operands_of(node)
        group = next((group for group in rule.linear if set(sums) <= set(group)), None)
        if group is None or not all(self._can_wait(operands[position]) for position in sums):
            return False
        forms = [
            self._holdings.form(value, PARTIAL if position in group else None)
            for position, value in enumerate(operands)
        ]
        for value, form in zip(node.results(), self._builder.repeat(node, forms).results()):
            self._holdings.define(value, Held(PARTIAL), form)
        return True

    def _can_wait(self, value: Value) -> bool:
        """Whether no reader needs the sum itself. If one does, all start from that one collective."""
        while value.node and is_view(value.node):
            (value,) = operands_of(value.node)
        return all(self._takes_terms(*each) for each in self._final_readers(value))

    def _final_readers(self, value: Value) -> Iterator[tuple[Node | GraphOutput, Value]]:
        for reader in self._readers.get(value, ()):
            if isinstance(reader, Node) and is_view(reader):
                yield from self._final_readers(reader.results()[0])
            else:
                yield reader, value

    def _takes_terms(self, reader: Node | GraphOutput, value: Value) -> bool:
        if not isinstance(reader, Node):
            return True
        rule, operands = self._rules[reader], operands_of(reader)
        held = list(map(self._holdings.held, operands))
        positions = {at for at, each in enumerate(operands) if each is value}
        is_linear = rule is not None and any(positions <= set(group) for group in rule.linear)
        return is_linear and not self._cuts_that_count(reader, held)

    def _scatter(self, node: Node, rule: Rule | None, position: int) -> bool:
        """Sum a value for one of its readers. Among tokens if it has some: sequence parallelism."""
        value = operands_of(node)[position]
        along = next(self._wished_cuts(value), None)
        shape = shape_of(value)
        if along is None and len(shape) == 3 and not is_one(shape[2]):
            # Whole rows lie in one piece, so they travel without being copied.
            rows = size_key(shape[0])
            dim = 0 if isinstance(rows, int) and rows % self._ranks == 0 else 1
            along = Along(dim, Cut.plain(shape[dim], self._ranks))
        if along is None or not value.meta.dtype.is_floating_point:
            return False
        self._holdings.form(value, along)
        return self._holdings.held(value).holding != PARTIAL

    def _wished_cuts(self, value: Value) -> Iterator[Along]:
        """Those that other operands of its readers have already."""
        for reader in self._readers.get(value, ()):
            if isinstance(reader, Node) and not is_view(reader) and (rule := self._rules[reader]):
                held = list(map(self._holdings.held, operands_of(reader)))
                for position, along in self._cuts_that_count(reader, held).items():
                    how = rule.split({position: along})
                    if how and (wished := how.operands[operands_of(reader).index(value)]):
                        yield wished


def _same_shape(first: Value, second: Value) -> bool:
    return list(map(size_key, first.meta.shape)) == list(map(size_key, second.meta.shape))
