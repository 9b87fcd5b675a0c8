"""What a call leaves behind in Python. The captured code around it knows only what a probe left."""

import contextlib
from collections.abc import Callable, Iterator, Set
from typing import NamedTuple

from torch import Tensor, nn

from shardweave.capture import batches
from shardweave.capture.example import CaptureTarget
from shardweave.capture.guards import Snapshot
from shardweave.capture.journal import Journal
from shardweave.capture.objects import Child

_ABSENT = object()


class Attribute(NamedTuple):
    module: nn.Module
    name: str


class Attributes:
    """Those of a module and of all inside it, one level deep, which is cheap enough for each call."""

    def __init__(self, module: nn.Module) -> None:
        self._before = {each: dict(vars(each)) for each in module.modules()}
        self._lists = [
            (Attribute(each, name), value, len(value))
            for each, state in self._before.items()
            for name, value in state.items()
            if type(value) is list
        ]

    def changed(self) -> set[Attribute]:
        found = {place for place, items, length in self._lists if len(items) != length}
        for module, before in self._before.items():
            now = vars(module)
            for name in now.keys() | before.keys():
                if _differs(before.get(name, _ABSENT), now.get(name, _ABSENT)):
                    found.add(Attribute(module, name))
        return found

    def stashes(self) -> Set[Attribute]:
        """The changed ones that hold tensors."""
        changed = self.changed()
        return {each for each in changed if batches.tensors_in(vars(each.module).get(each.name))}

    def restore(self) -> None:
        for module, before in self._before.items():
            vars(module).clear()
            vars(module).update(before)
        for _, items, length in self._lists:
            del items[length:]


@contextlib.contextmanager
def noting_reads(module: nn.Module, is_exempt: Callable[[], bool]) -> Iterator[set[Attribute]]:
    """Collects the attributes of a module, and of all inside it, that are read in the block."""
    read: set[Attribute] = set()

    def noted(self: nn.Module, name: str) -> object:
        if not is_exempt():
            read.add(Attribute(self, name))
        return object.__getattribute__(self, name)

    kinds = {each: type(each) for each in module.modules()}
    try:
        for each, kind in kinds.items():
            members = {"__getattribute__": noted, "__module__": kind.__module__}
            each.__class__ = type(kind.__name__, (kind,), members)
        yield read
    finally:
        for each, kind in kinds.items():
            each.__class__ = kind


def _differs(old: object, new: object) -> bool:
    is_plain = type(old) is type(new) and isinstance(old, int | float | str)
    return old != new if is_plain else old is not new


class Surroundings(Snapshot):
    """All that a module can reach, such as globals, but for what `Attributes` watches in each call."""

    def __init__(
        self,
        module: nn.Module,
        target: CaptureTarget,
        stashes: Set[Attribute],
        journal: Journal | None = None,
    ) -> None:
        self._stashes = stashes
        super().__init__({"module": module}, target.authors, target.sharding, journal)

    def _attributes_of_module(self, module: nn.Module) -> list[Child]:
        return [
            (name, value)
            for name, value in super()._attributes_of_module(module)
            if not isinstance(value, Tensor | int | float | str | None)
            and (module, name) not in self._stashes
        ]
