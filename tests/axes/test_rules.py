"""Split and recombined equals whole, for each operator, dimension and cut."""

import random

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from reference import close

from shardweave import _torch
from shardweave.axes import operators
from shardweave.axes.building import RESHAPES, Builder, arguments_of, mapped, operands_of
from shardweave.axes.expansions import EXPANSIONS, expand
from shardweave.axes.operators import MAKERS, Rules
from shardweave.axes.rules import Partial
from shardweave.ir import TensorMeta, aten
from shardweave.state.cuts import Along, Cut

from .calls import FAMILIES, Counting, calls

SIZES = st.tuples(*[st.integers(1, 9)] * 3)
by_family = pytest.mark.parametrize("family", FAMILIES, ids=lambda each: each.__name__[1:])


class Bench:
    """Writes flat nodes on real tensors, and computes them."""

    def __init__(self):
        self.builder, self.tensors = Builder(_torch.new_fake_mode(symbolic=False)), {}

    def value(self, tensor):
        value = self.builder.value(TensorMeta.of(tensor))
        self.tensors[value] = tensor
        return value

    def _counting(self, wanted):
        value = self.builder(aten.arange.default, wanted.length)
        self.compute(self.builder.take(), [])
        return value

    def node(self, op, args, kwargs):
        args = mapped(args, Counting, self._counting)
        args, kwargs = mapped([args, kwargs], torch.Tensor, self.value)
        self.builder.call_all(op, *args, **kwargs)
        (node,) = self.builder.take()
        return node

    def compute(self, nodes, values):
        for node in nodes:
            args, kwargs = arguments_of(node, [self.tensors[each] for each in operands_of(node)])
            op = aten.reshape.default if node.op in RESHAPES else node.op
            results = op(*args, **kwargs)
            listed = results if isinstance(results, tuple) else [results]
            self.tensors.update(zip(node.outputs, listed))
        return [self.tensors[value] for value in values]

    def operands(self, node):
        return [self.tensors[value] for value in operands_of(node)]


def some_cuts(length, ranks, chance):
    """A plain one, one of repeated runs, and one of unequal runs."""

    def run(length):
        outer = chance.choice([n for n in range(1, length + 1) if length % n == 0])
        inner = chance.choice([n for n in range(1, length + 1) if length // outer % n == 0])
        return outer, length // outer // inner, inner

    yield Cut.plain(length, ranks)
    yield Cut.of([run(length)], ranks)
    for parts in (3, 4):
        if length % parts == 0:
            first = length // parts
            yield Cut.of([(1, first, 1), (1, first, 1), (1, length - 2 * first, 1)], ranks)


def recombined(bench, node, rule, how, ranks):
    by_rank = []
    for rank in range(ranks):
        parts = [
            bench.value(along.cut.part(whole, along.dim, rank).contiguous() if along else whole)
            for whole, along in zip(bench.operands(node), how.operands, strict=True)
        ]
        results = rule.run_on(bench.builder, node, how, parts, rank)
        by_rank.append(bench.compute(bench.builder.take(), results))
    for value, holding, parts in zip(node.results(), how.results, zip(*by_rank), strict=True):
        if isinstance(holding, Partial):
            yield holding.combine(torch.stack(parts), [0])
            continue
        whole = torch.zeros(value.meta.shape, dtype=parts[0].dtype)
        for rank, part in enumerate(parts):
            assert part.shape == holding.shape_on(whole.shape, rank)
            holding.cut.put(whole, holding.dim, rank, part)
        yield whole


def splittings(rule, ranks, chance):
    for position, shape in enumerate(rule.shapes):
        for dim, length in enumerate(shape):
            for cut in some_cuts(length, ranks, chance) if length else ():
                if how := rule.split({position: Along(dim, cut)}):
                    assert [*how.operands, *how.results][position] == Along(dim, cut)
                    yield how


@by_family
def test_split_and_recombined_equals_whole(family):
    check_splittings(family, (4, 6, 5), ranks=2, seed=0)


@pytest.mark.exhaustive
@by_family
@settings(max_examples=3)
@given(sizes=SIZES, ranks=st.integers(2, 4), seed=st.integers(0, 99))
def test_the_same_at_other_sizes(family, sizes, ranks, seed):
    check_splittings(family, sizes, ranks, seed)


def check_splittings(family, sizes, ranks, seed):
    bench, chance = Bench(), random.Random(seed)
    for call in calls(family, sizes):
        node = bench.node(*call)
        if (rule := Rules()[node]) is None:
            assert node.op in EXPANSIONS
            continue
        expected = bench.compute([node], node.results())
        found = list({repr(how): how for how in splittings(rule, ranks, chance)}.values())
        assert found or sizes != (4, 6, 5) or node.op is aten.mean.default, (
            f"{node.op} cannot be split at all"
        )
        for how in found:
            actual = list(recombined(bench, node, rule, how, ranks))
            close(actual, expected, f"{call[0]} {how}", rtol=1e-5, atol=1e-6)


@by_family
def test_what_is_called_linear_is(family):
    bench, checked = Bench(), 0
    for call in calls(family, (4, 6, 5)):
        node = bench.node(*call)
        rule, operands = Rules()[node], bench.operands(node)
        for group in rule.linear if rule else ():
            first = [torch.randn_like(x) if at in group else x for at, x in enumerate(operands)]
            second = [x - y if at in group else x for at, (x, y) in enumerate(zip(operands, first))]
            terms = []
            for tensors in (operands, first, second):
                copy = bench.builder.repeat(node, list(map(bench.value, tensors)))
                terms += bench.compute(bench.builder.take(), copy.results())
            torch.testing.assert_close(terms[1] + terms[2], terms[0], msg=str(node.op))
            checked += 1
    assert checked


@pytest.mark.parametrize("family", FAMILIES[2:])
@settings(max_examples=3)
@given(sizes=SIZES)
@example(sizes=(4, 6, 5))
def test_an_expansion_equals_its_operator(family, sizes):
    bench, checked = Bench(), 0
    for call in calls(family, sizes):
        node = bench.node(*call)
        expected = bench.compute([node], node.results())
        if nodes := expand(bench.builder, node):
            actual = bench.compute(nodes, node.results())
            close(actual, expected, f"{call[0]}", rtol=1e-5, atol=1e-6)
            checked += 1
    assert checked


def test_dropout_expands_to_the_same_draws():
    bench = Bench()
    node = bench.node(aten.native_dropout.default, [torch.randn(4, 6), 0.3, True], {})
    results = []
    for nodes in ([node], expand(bench.builder, node)):
        torch.manual_seed(0)
        results.append(bench.compute(nodes, node.results()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_attention_on_a_gpu_splits_by_heads(kernel):
    """Shapes only: these kernels cannot run here, and share their rule with the one that can."""
    bench = Bench()
    builder = bench.builder

    def split(op, *args):
        results = builder.call_all(op, *args)
        (node,) = builder.take()
        rule = Rules()[node]
        how = rule.split({0: Along(1, Cut.plain(8, 2))})
        parts = [
            builder.value(TensorMeta.contiguous(along.shape_on(x.meta.shape, 0), *x.meta[2:]))
            if along
            else x
            for x, along in zip(operands_of(node), how.operands)
        ]
        made = rule.run_on(builder, node, how, parts, 0)
        builder.take()
        for whole, part, along in zip(node.results(), made, how.results, strict=True):
            assert part.meta.shape == (
                along.shape_on(whole.meta.shape, 0) if along else whole.meta.shape
            )
        assert how.results[0].dim == 1
        return results

    q, k, v = (bench.value(torch.empty(2, 8, 16, 32, device="meta").half()) for _ in range(3))
    forward, backward = (
        getattr(aten, f"_scaled_dot_product_{kernel}_attention{suffix}").default
        for suffix in ("", "_backward")
    )
    if kernel == "flash":
        out, totals, _, _, _, _, seed, offset, _ = split(forward, q, k, v)
        split(backward, out, q, k, v, out, totals, None, None, 16, 16, 0.0, True, seed, offset)
    elif kernel == "efficient":
        bias = bench.value(torch.empty(2, 8, 16, 16, device="meta").half())
        out, totals, seed, offset = split(forward, q, k, v, bias, True)
        split(backward, out, q, k, v, bias, out, totals, seed, offset, 0.0, [True] * 4)
    else:
        out, totals, _, _, _, _, seed, offset, _ = split(forward, q, k, v, None, True)
        split(
            backward, out, q, k, v, out, totals, seed, offset, None, None, None, 16, 16, 0.0, True
        )


def test_every_rule_and_expansion_is_tested():
    tested = {op for family in FAMILIES for op, _, _ in calls(family, (2, 2, 2))}
    tested |= {aten.native_dropout.default, *operators.overloads(operators.ATTENTIONS)}
    tested.add(
        aten._fused_rms_norm_backward.default
    )  # It has no CPU kernel, and the rule of norms.
    assert {*MAKERS, *EXPANSIONS} - tested == set()
