"""Tensors that a step stores in Python state, as in `self.last_loss = loss`.

A captured step runs no Python, so such a place would keep its old value. After each step it gets
a stand-in instead, which raises when it is read.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.capture.journal import Place
from shardweave.errors import UsageError


class Uncomputed(Tensor):
    """Has a stashed tensor's shape, dtype and device, but no storage. Every operator raises."""

    __torch_function__ = _torch.NO_TORCH_FUNCTION
    _where: str

    @staticmethod
    def like(fake: Tensor, where: str) -> "Uncomputed":
        shape = [_torch.example_value(size) for size in fake.shape]
        tensor: Uncomputed = _torch.without_storage(Uncomputed, shape, fake.dtype, fake.device)
        tensor._where = where
        return tensor

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise UsageError(
            f"The step stores a tensor in `{self._where}`, but a captured step runs no Python, so "
            "that tensor has no values. Return it in a Result, or copy_() it into a buffer."
        )

    tolist = numpy = __format__ = _refuse

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        leaves = _torch.pytree.tree_leaves((args, kwargs))
        return next(each for each in leaves if isinstance(each, Uncomputed))._refuse()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<`{self._where}`, which a captured step does not compute>"

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self


class Stash(NamedTuple):
    """A place in which the step stores a tensor that it has computed."""

    place: Place
    stand_in: object  # What the step puts there, with `Uncomputed` for its tensors.

    def invalidate(self) -> None:
        """Replace what the place holds, which a step has just made out of date."""
        self.place.set(self.stand_in)


def found_in(changed: Iterable[Place], is_computed: Callable[[Tensor], bool]) -> list[Stash]:
    """Those of the places, changed by a trace, that now hold something computed by the step."""
    stashes = []
    for place in changed:
        leaves, structure = _torch.pytree.tree_flatten(place.get())
        fakes = [leaf for leaf in leaves if isinstance(leaf, _torch.FakeTensor)]
        # A reference to a parameter, as recurrent layers keep, is no result.
        if any(is_computed(fake) for fake in fakes if not isinstance(fake, torch.nn.Parameter)):
            stand_ins = [
                Uncomputed.like(leaf, place.name) if isinstance(leaf, torch.Tensor) else leaf
                for leaf in leaves
            ]
            stashes.append(Stash(place, _torch.pytree.tree_unflatten(stand_ins, structure)))
    return stashes
