"""Writes what one loop does with one chunk.

The body has the operators of the graph. In its tensors, the last token dimension has the chunk's
size and the others have the size 1.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from shardweave import _torch
from shardweave.axes.building import Builder, arguments_of, mapped, operands_of, shape_of
from shardweave.axes.operators import Rules
from shardweave.axes.tokens import Slice, Tokens, follow, of_one_token
from shardweave.ir import SYMBOLIC, Node, TensorMeta, Value, aten
from shardweave.passes.chunks import rows
from shardweave.passes.chunks.finding import Members, has_fixed_sizes, slices_tokens
from shardweave.passes.chunks.loop import Result


class Body:
    """It takes what it needs of the graph as it goes, and notes that in `rows` and `constants`."""

    def __init__(
        self, outer: Builder, rules: Rules, found: Members, kept: Mapping[Node, Value], size: int
    ) -> None:
        """`kept` has the logits that earlier loops have left, by head."""
        self._outer, self._rules, self._found, self._kept = outer, rules, found, kept
        self.builder = Builder(_torch.new_fake_mode(symbolic=True))
        self.size = _torch.new_size(self.builder.mode, "chunk", size)
        # From the body's inputs to what they are in the graph.
        self.rows: dict[Value, Value] = {}
        self.constants: dict[Value, Value] = {}
        self.results: list[Result] = []
        self._made: dict[Hashable, Value] = {}

    def give(self, value: Value) -> None:
        """Make a member's value the loop's next result."""
        node = value.node
        assert node is not None
        found, builder = self._found.members[node].tokens, self.builder
        tokens = self._found.tokens_of(value)
        if tokens.dims:
            made = rows.to_rows(builder, self._inner(value), Tokens(tokens.dims))
            self.results.append(Result("rows", [made]))
            return
        operands = self._operands(node, found, are_members=True)
        if tokens.slices:
            operands = [self._where_present(each, own) for each, own in zip(operands, found)]
        if node.op is aten.mm.default:
            self.results.append(Result("product", operands))
        else:
            self.results.append(Result("sum", self._call(node, found, operands)))

    def _shape(self, shape: Sequence[Any], tokens: Tokens) -> list[Any]:
        sizes = dict.fromkeys(tokens.dims, 1) | dict.fromkeys(tokens.dims[-1:], self.size)
        return [sizes.get(dim, _torch.example_value(size)) for dim, size in enumerate(shape)]

    def _inner(self, value: Value) -> Value:
        node = value.node
        assert node is not None
        if value not in self._made:
            if node in self._kept:
                self._made[value] = self._input(self._kept[node])
            else:
                found = self._found.members[node].tokens
                operands = self._operands(node, found, are_members=True)
                self._made.update(zip(node.results(), self._call(node, found, operands)))
        return self._made[value]

    def _operands(self, node: Node, found: Sequence[Tokens], are_members: bool) -> list[Value]:
        operands = []
        for value, tokens in zip(operands_of(node), found):
            if are_members and value in self._found.tokens:
                operands.append(self._inner(value))
            elif 0 < len(tokens.dims) < len(found[-1].dims):
                broadcast = self._for_every_token(value, shape_of(node.results()[0]), found[-1])
                operands.append(self._from_outside(broadcast, found[-1]))
            else:
                operands.append(self._from_outside(value, tokens))
        return operands

    def _for_every_token(self, value: Value, result: Sequence[Any], tokens: Tokens) -> Value:
        shape = [*[1] * (len(result) - len(value.meta.shape)), *value.meta.shape]
        sizes = [result[dim] if dim in tokens.dims else size for dim, size in enumerate(shape)]
        return self._outer(aten.expand.default, self._outer.reshape(value, shape), sizes)

    def _from_outside(self, value: Value, tokens: Tokens) -> Value:
        key = value, tokens if tokens.dims else None
        if key not in self._made:
            self._made[key] = self._remade(value, tokens) or self._taken(value, tokens)
        return self._made[key]

    def _remade(self, value: Value, tokens: Tokens) -> Value | None:
        """Some of what has the logits' size does not follow from them, such as one-hot targets."""
        node = value.node
        if node is None or node.is_heavy or len(node.results()) > 1:
            return None
        is_number = not value.meta.shape and not operands_of(node)  # A zero must be seen to be one.
        if not (is_number or self._found.is_wide(value, tokens)) or not (rule := self._rules[node]):
            return None
        found = follow(node, rule, rule.operand_count, tokens)
        if found is None or not has_fixed_sizes(node, rule, found):
            return None
        return self._call(node, found, self._operands(node, found, are_members=False))[0]

    def _taken(self, value: Value, tokens: Tokens) -> Value:
        if not tokens.dims:
            constant = self.builder.value(value.meta.concrete())
            self.constants[constant] = value
            return constant
        chunk = self._input(rows.to_rows(self._outer, value, tokens))
        shape = self._shape(value.meta.shape, tokens)
        return rows.from_rows(self.builder, chunk, Tokens(tokens.dims), shape)

    def _input(self, all_rows: Value) -> Value:
        meta = all_rows.meta
        shape = [self.size, *of_one_token(meta.concrete().shape, Tokens((0,)))]
        chunk = self.builder.value(TensorMeta.contiguous(shape, meta.dtype, meta.device))
        self.rows[chunk] = all_rows
        return chunk

    def _call(self, node: Node, found: Sequence[Tokens], operands: list[Value]) -> list[Value]:
        builder, rule = self.builder, self._rules[node]
        assert rule is not None
        builder.at(node.task, node.origin)
        if slices_tokens(node, found):  # A chunk has its tokens, whichever slices hold them.
            is_backward = len(found[0].slices) > len(found[1].slices)
            return [self._where_present(operands[0], found[0]) if is_backward else operands[0]]
        args, kwargs = mapped(arguments_of(node, operands), SYMBOLIC, _torch.example_value)
        if rule.size_argument is not None:
            args[rule.size_argument] = self._shape(shape_of(node.results()[0]), found[-1])
        made = builder.call_all(node.operator, *args, **kwargs)
        return [new for new, old in zip(made, node.outputs) if new and old]

    def _where_present(self, value: Value, tokens: Tokens) -> Value:
        flags = self._presence(tokens.slices, value)
        shape = self._shape([1] * len(value.meta.shape), tokens)
        return self.builder.only_where(self.builder.reshape(flags, shape), value)

    def _presence(self, slices: tuple[Slice, ...], like: Value) -> Value:
        if slices not in self._made:
            self._made[slices] = self._input(rows.is_present(self._outer, slices, like))
        return self._made[slices]
