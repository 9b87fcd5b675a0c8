"""One call of a torch function, with its tensors sorted by where their values lie."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardweave import _torch
from shardweave.state.tensors.layout import HOME, Home, Owner, home_of

TorchFunction = Callable[..., Any]

IN_PLACE_OPERATORS = {"iadd", "isub", "imul", "idiv", "itruediv", "ipow", "imod", "iand", "ior"}
# By `id`, because `Module.to` swaps a parameter's attributes away but keeps the object.
owners: weakref.WeakValueDictionary[int, Owner] = weakref.WeakValueDictionary()


def owner_of(tensor: Tensor) -> Owner | None:
    """None unless the tensor is itself a parameter of a sharded model."""
    owner = owners.get(id(tensor))
    return owner if owner is not None and owner.tensor is tensor else None


def is_derived(item: object) -> bool:
    """Whether it is an unsharded result of stored tensors alone, and so is equal on all ranks."""
    return getattr(type(item), "is_derived", False)


def plain(tensor: Tensor) -> Tensor:
    """The same values, for code that must not be routed."""
    return _torch.plain_alias(tensor) if is_derived(tensor) else tensor


def tensors_in(item: object) -> Iterator[Tensor]:
    if isinstance(item, Tensor):
        yield item
    elif isinstance(item, list | tuple):
        for each in item:
            if isinstance(each, Tensor):
                yield each
            elif isinstance(each, list | tuple):
                yield from tensors_in(each)


def replaced(item: Any, replace: Callable[[Tensor], object]) -> Any:
    """`item`, with each tensor in it, or in its nested lists and tuples, replaced."""
    if isinstance(item, Tensor):
        return replace(item)
    if type(item) in (list, tuple):
        return type(item)(replaced(each, replace) for each in item)
    return item


class Call:
    """A torch function and its arguments, of which at least one tensor has a `Home`.

    Each tensor is of one of three kinds: stored (`is_stored`), derived from stored ones alone
    (`is_derived`), or `foreign`.
    """

    def __init__(
        self,
        function: TorchFunction,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        derived_type: type[Tensor],
    ) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.name = name_of(function)
        self.tensors = list(tensors_in([*args, *kwargs.values()]))
        self.stored = list(filter(self.is_stored, self.tensors))
        self.home: Home = next(filter(None, map(home_of, [*self.stored, *self.tensors])))
        self._derived_type = derived_type

    @staticmethod
    def is_stored(item: object) -> bool:
        """Whether it is a parameter, a gradient or a tensor laid out as those are."""
        return isinstance(item, DTensor) or (home_of(item) is not None and not is_derived(item))

    @property
    def target(self) -> Any:
        """What the function's name or its `out` says that it edits, or None."""
        name = self.name
        is_operator = name.strip("_") in IN_PLACE_OPERATORS or name == "__setitem__"
        if self.args and (is_operator or (name.endswith("_") and not name.endswith("__"))):
            return self.args[0]
        return self.kwargs.get("out")

    @property
    def overwrites_by_collective(self) -> bool:
        """Whether it is one of `torch.distributed`'s, and its first argument is not a plain tensor."""
        module = getattr(self.function, "__module__", None)
        return module == torch.distributed.all_reduce.__module__ and any(
            map(home_of, tensors_in(self.args[:1] or self.kwargs.get("tensor")))
        )

    @property
    def owners(self) -> list[Owner]:
        return list(filter(None, map(owner_of, self.stored)))

    @property
    def is_pinned(self) -> bool:
        return any(owner.is_pinned for owner in self.owners)

    @property
    def is_tracked(self) -> bool:
        """Whether autograd will record the call."""
        if self.name == "detach" or self.name.endswith("_like") or not torch.is_grad_enabled():
            return False
        return any(tensor.requires_grad for tensor in self.tensors)

    @property
    def foreign(self) -> list[Tensor]:
        """The tensors that come from elsewhere, and so may differ between ranks."""
        return [t for t in self.tensors if not self.is_stored(t) and not is_derived(t)]

    def with_tensors(self, replace: Callable[[Tensor], Tensor]) -> object:
        """Make the call, with each tensor replaced."""
        kwargs = {key: replaced(value, replace) for key, value in self.kwargs.items()}
        return self.function(*replaced(tuple(self.args), replace), **kwargs)

    def derived(self, result: Tensor) -> Tensor:
        """Mark a new plain tensor as computed from stored ones alone."""
        result.__class__ = self._derived_type
        setattr(result, HOME, self.home._replace(encoding=None))
        return result


def name_of(function: Any) -> str:
    """For the getter of an attribute, the attribute's name."""
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name
