"""Other ways to write operators that read values, so that they read fewer of them, or none.

Most take activations, though only a mask or a length decides their shape. That operand is then
read by itself, as it may stem from the batch.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardweave import _torch
from shardweave.capture.recorder import Recorder
from shardweave.ir import Node, Opaque, TensorMeta, aten
from shardweave.state.tensors.operands import tensors_in

_CTC, _CTC_BACKWARD = _torch.CTC_LOSS
_LISTS = (list, tuple)


def rewritten(
    recorder: Recorder, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """The operator's result, or None if there is no other way to write it."""
    run = recorder.run
    if node.op is aten.index.Tensor:
        return run(aten.index.Tensor, args[0], _without_masks(recorder, args[1]))
    if node.op is aten.masked_select.default:
        shape = torch.broadcast_shapes(args[0].shape, args[1].shape)
        tensor, mask = (run(aten.expand.default, each, list(shape) or [1]) for each in args)
        return run(aten.index.Tensor, tensor, [mask])
    if node.op is _CTC:
        return _ctc_loss(recorder, *args, **kwargs)
    if node.op is _CTC_BACKWARD:
        meta = TensorMeta.of(args[1])
        return recorder.run_opaque(Uncompiled(_CTC_BACKWARD), args, [meta])[0]
    if node.op is aten._local_scalar_dense.default:
        return _certain_chance(node)
    return None


def _without_masks(recorder: Recorder, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    plain: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            plain.append(index)
        else:
            found = recorder.run(aten.nonzero.default, index)
            recorder.masks[recorder.ref(found).value] = recorder.ref(index)
            plain += (recorder.run(aten.select.int, found, 1, dim) for dim in range(index.dim()))
    return plain


def _certain_chance(node: Node) -> bool | None:
    """Models draw for LayerDrop even when its rate is zero, and `rand() < 0` never holds."""
    comparison = next(node.refs()).value.node
    if not comparison or comparison.op not in (aten.lt.Scalar, aten.ge.Scalar):
        return None
    drawn, rate = comparison.args
    is_uniform = drawn.value.node and drawn.value.node.op is aten.rand.default
    if not is_uniform or not isinstance(rate, int | float) or rate > 0:
        return None
    return comparison.op is aten.ge.Scalar


class Uncompiled(Opaque):
    """An operator whose shapes a compiler cannot work out."""

    def __init__(self, op: _torch.OpOverload) -> None:
        self.name, self._op = op.__name__.partition(".")[0], op

    def __call__(self, *operands: Any) -> Sequence[Tensor]:
        result = self._op(*operands)
        return [result] if isinstance(result, Tensor) else result


def _ctc_loss(
    recorder: Recorder,
    log_probs: Tensor,
    targets: Tensor,
    lengths: Tensor,
    counts: Tensor,
    *rest: Any,
) -> tuple[Tensor, ...]:
    """Its table of probabilities has a width that follows from the longest target."""
    run, (steps, rows, _) = recorder.run, log_probs.shape
    places = run(aten.arange.default, targets.shape[-1], device=counts.device)
    is_used = run(aten.lt.Tensor, places, run(aten.max.default, counts))
    longest = run(aten.nonzero.default, is_used).shape[0]
    shapes = [rows], [rows, steps, 2 * longest + 1]
    metas = [TensorMeta.contiguous(shape, log_probs.dtype, log_probs.device) for shape in shapes]
    operands = log_probs, targets, lengths, counts, *rest
    return tuple(recorder.run_opaque(Uncompiled(_CTC), operands, metas))


class StackedScalars(TorchFunctionMode):
    """`torch.tensor([a, b])` reads its tensors' values where no operator shows. This stacks them."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_list = function in (torch.tensor, torch.as_tensor) and args and type(args[0]) in _LISTS
        if not is_list or not any(isinstance(t, _torch.FakeTensor) for t in tensors_in(args[0])):
            return function(*args, **kwargs)
        with _torch.without_dispatch_modes():  # Torch decides the dtype, the device and any error.
            blanks = _torch.pytree.tree_map(_blank, args[0])
            like = function(blanks, *args[1:], **kwargs)
        entries = [
            each.detach().reshape(()).to(like.device, like.dtype)
            if isinstance(each, Tensor)
            else torch.full((), each, dtype=like.dtype, device=like.device)
            for each in _torch.pytree.tree_leaves(args[0])
        ]
        return torch.stack(entries).view(like.shape).requires_grad_(like.requires_grad)


def _blank(item: object) -> object:
    if isinstance(item, Tensor):
        return torch.zeros(list(map(int, item.shape)), dtype=item.dtype)
    return _torch.example_value(item)
