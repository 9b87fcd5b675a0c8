"""Finds which stored tensors lie where in a converted one, so that a part of it can be read alone.

Most conversions only stack, join, split and transpose. Run on the meta device, such a one shows its
result as pieces, each a view of one stored tensor. A rank then copies the pieces that overlap its
shard, and the converted tensor is never built.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# None of these writes to its input. A result that is a copy, as of `reshape`, has no known pieces.
_READ_ONLY = frozenset(
    {
        *("__get__", "dim", "numel", "size"),
        *("__getitem__", "chunk", "narrow", "split", "unbind"),
        *("permute", "reshape", "squeeze", "transpose", "unsqueeze", "view"),
    }
)


class Piece(NamedTuple):
    """A view of the stored tensor `key`, which begins at `offsets` in the converted one."""

    key: str
    view: Tensor  # On the meta device. Its strides and offset are within the stored tensor.
    offsets: tuple[int, ...]

    @classmethod
    def of(cls, key: str, view: Tensor) -> "Piece":
        """The only piece of a tensor."""
        return cls(key, view, (0,) * view.dim())

    def copy_overlap(
        self, read: Callable[[str], Tensor], target: Tensor, target_offsets: Sequence[int]
    ) -> None:
        """Fill in what it has of `target`, a box of the converted tensor. If nothing, read nothing."""
        view = self.view
        for dim, (own, other) in enumerate(zip(self.offsets, target_offsets)):
            start = max(own, other)
            length = min(own + view.shape[dim], other + target.shape[dim]) - start
            if length <= 0:
                return
            view = view.narrow(dim, start - own, length)
            target = target.narrow(dim, start - other, length)
        stored = read(self.key)
        offset = stored.storage_offset() + view.storage_offset()
        target.copy_(stored.as_strided(view.shape, view.stride(), offset))


class PieceTracer(TorchFunctionMode):
    """Follows meta tensors through a conversion. After any operator it does not know, it gives up."""

    def __init__(self, stored: Mapping[str, Tensor]) -> None:
        super().__init__()
        # Both keep their tensors alive, so that no `id` is used twice.
        self._stored = {id(t.untyped_storage()): (key, t) for key, t in stored.items()}
        self._joined: dict[int, tuple[Tensor, list[Piece]]] = {}
        self._has_given_up = False

    def pieces(self, tensor: Tensor) -> list[Piece] | None:
        """What covers `tensor`, or None if it takes the conversion itself to compute it."""
        if self._has_given_up:
            return None
        if id(tensor) in self._joined:
            return self._joined[id(tensor)][1]
        if id(tensor.untyped_storage()) in self._stored:
            key, stored = self._stored[id(tensor.untyped_storage())]
            if stored.dtype == tensor.dtype:
                return [Piece.of(key, tensor)]
        return None

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.contiguous:  # The values are the same, and a view has known pieces.
            return args[0]
        result = func(*args, **kwargs)
        if func in (torch.stack, torch.cat) and args and set(kwargs) <= {"dim"}:
            dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            self._note_join(result, args[0], dim % result.dim(), is_stack=func is torch.stack)
        elif func.__name__ not in _READ_ONLY and _has_tensor([args, list(kwargs.values())]):
            self._has_given_up = True
        return result

    def _note_join(self, result: Tensor, parts: Sequence[Tensor], dim: int, is_stack: bool) -> None:
        joined, start = [], 0
        for part in parts:
            pieces = self.pieces(part)
            if pieces is None or not part.numel():
                return
            for key, view, own_offsets in pieces:
                offsets = list(own_offsets)
                if is_stack:
                    view = view.unsqueeze(dim)
                    offsets.insert(dim, 0)
                offsets[dim] += start
                joined.append(Piece(key, view, tuple(offsets)))
            start += 1 if is_stack else part.shape[dim]
        self._joined[id(result)] = result, joined


def _has_tensor(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_tensor, value))
    return isinstance(value, Tensor)
