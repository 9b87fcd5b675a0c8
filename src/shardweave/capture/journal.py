"""Puts the user's Python state back after a trace, and keeps the trace from what cannot be put back."""

import contextlib
import random
import threading
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from shardweave.capture import objects
from shardweave.capture.failures import ChangesState
from shardweave.capture.objects import MISSING, Kind


class Place(NamedTuple):
    """One variable, attribute or entry, and what it held."""

    name: str
    get: Callable[[], Any]
    set: Callable[[Any], None]
    value: Any


class _SavedList(NamedTuple):
    """A list and a copy of it. It may be long, so a plain value gets a `Place` only once replaced."""

    items: list[object]
    before: list[object]

    def replaced_values(self) -> Iterator[Place]:
        for index, (new, old) in enumerate(zip(self.items, self.before)):
            if new is not old and _is_plain_value(old):
                yield Place(f"[{index}]", *_item(self.items, index), old)


def _is_plain_value(item: object) -> bool:
    return objects.kind_of(type(item)) is Kind.VALUE


class _Tripwire:
    """Stands for an opaque object while a step is traced. Other threads reach the real one."""

    def __init__(self, name: str, real: Any, tripped: list[ChangesState]) -> None:
        thread = threading.get_ident()

        def use() -> Any:
            if threading.get_ident() != thread:
                return real
            kind = type(real).__name__
            tripped.append(
                ChangesState(f"it uses `{name}`, a {kind} whose state cannot be watched")
            )
            raise tripped[-1]

        vars(self)["_use"] = use

    def __getattr__(self, name: str) -> Any:
        return getattr(self._use(), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._use()(*args, **kwargs)

    def __iter__(self) -> Any:
        return iter(self._use())

    def __next__(self) -> Any:
        return next(self._use())

    def __len__(self) -> int:
        return len(self._use())

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, key: Any) -> Any:
        return self._use()[key]


class _WatchedGroups(list[Any]):
    """An optimizer's `param_groups`. They change at most steps, but matter only if they are read."""

    is_read = False

    def __getitem__(self, index: Any) -> Any:
        self.is_read = True
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[Any]:
        self.is_read = True
        return super().__iter__()


class Journal:
    def __init__(self) -> None:
        self.optimizers_read: list[torch.optim.Optimizer] = []
        self.tripped: list[ChangesState] = []
        self._restorers: list[Callable[[], None]] = []
        self._places: dict[int, list[Place]] = defaultdict(list)  # By the `id` of their owner.
        self._lists: list[_SavedList] = []
        self._parents: dict[int, list[Any]] = defaultdict(list)
        self._opaque: list[tuple[str, Any]] = []
        self._optimizers: list[torch.optim.Optimizer] = []
        self._generators = random.getstate(), np.random.get_state()
        self._default_dtype = torch.get_default_dtype()

    def note(self, name: Any, item: Any, kind: Kind, children: Sequence[tuple[Any, Any]]) -> None:
        for _, child in children:
            self._parents[id(child)].append(item)
        if kind is Kind.OPAQUE and not objects.is_output(item):
            self._opaque.append((name if isinstance(name, str) else f"[{name}]", item))
        elif kind is Kind.OPTIMIZER:
            self._optimizers.append(item)
            for group in item.param_groups:
                self._keep_dict(item, group)
        elif kind is Kind.ARRAY:
            self._keep_array(np.asarray(item))
        elif kind is Kind.CLASS:
            self._keep_class(item, children)
        elif kind is Kind.FUNCTION:
            self._keep_attributes(item, vars(item))
            for variable, cell in zip(item.__code__.co_freevars, item.__closure__ or ()):
                self._keep(item, variable, _cell(cell))
        elif kind in (Kind.MODULE, Kind.MAPPING, Kind.COLLECTION, Kind.RECORD):
            self._keep_contents(item)
            self._keep_attributes(item, getattr(item, "__dict__", None))

    def note_globals(
        self, function: types.FunctionType, scopes: Iterable[dict[str, Any]], names: Iterable[str]
    ) -> None:
        for scope in scopes:
            for name in names:
                self._keep(function, name, _entry(scope, name))

    def _keep(self, owner: Any, name: Any, accessors: "Accessors") -> None:
        get, put = accessors
        label = name if isinstance(name, str) else f"[{name}]"
        self._places[id(owner)].append(Place(label, get, put, get()))

    def _keep_attributes(self, item: Any, state: Any) -> None:
        if isinstance(state, dict):
            self._keep_dict(item, state)
        for slot in objects.slots_of(type(item)):
            self._keep(item, slot.__name__, _slot(slot, item))

    def _keep_contents(self, item: Any) -> None:
        if isinstance(item, dict):
            self._keep_dict(item, item)
        elif isinstance(item, list | deque | set):
            contents = list(item)

            def restore() -> None:
                if len(item) != len(contents) or any(a is not b for a, b in zip(item, contents)):
                    item.clear()
                    (item.update if isinstance(item, set) else item.extend)(contents)

            self._restorers.append(restore)
            if isinstance(item, list):
                self._lists.append(_SavedList(item, contents))
                for index, value in enumerate(contents):
                    if not _is_plain_value(value):  # It may have to give way to a tripwire.
                        self._keep(item, index, _item(item, index))

    def _keep_dict(self, owner: Any, table: dict[Any, Any]) -> None:
        keys = set(table)

        def drop_new_keys() -> None:
            for key in table.keys() - keys:
                del table[key]

        self._restorers.append(drop_new_keys)
        for key in list(table):
            self._keep(owner, key if isinstance(key, str | int) else "a dict", _entry(table, key))

    def _keep_class(self, kind: type, children: Sequence[tuple[Any, Any]]) -> None:
        """`Base.count += 1` sets an attribute of whichever class it names."""
        for base in kind.__mro__ if children else ():
            for name, _ in children:
                if base is kind or name in vars(base):
                    self._keep(kind, name, _class_attribute(base, name))

    def _keep_array(self, values: np.ndarray[Any, Any]) -> None:
        if values.flags.writeable:
            before = values.copy()
            self._restorers.append(lambda: np.copyto(values, before))

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """In here the first use of an opaque object raises, before it has changed anything."""
        with contextlib.ExitStack() as stack:
            for name, item in self._opaque:
                self._hide(name, item, item, stack, set())
            for optimizer in self._optimizers:
                groups = _WatchedGroups(optimizer.param_groups)
                stack.callback(self._unwatch, optimizer, optimizer.param_groups, groups)
                vars(optimizer)["param_groups"] = groups
            yield

    def _unwatch(self, optimizer: Any, groups: list[Any], watched: _WatchedGroups) -> None:
        vars(optimizer)["param_groups"] = groups
        if watched.is_read and optimizer not in self.optimizers_read:
            self.optimizers_read.append(optimizer)

    def _hide(
        self, name: str, opaque: Any, item: Any, stack: contextlib.ExitStack, seen: set[int]
    ) -> None:
        """Put a tripwire wherever `item` is. Where that is in a tuple, say, hide the tuple."""
        if not self._parents[id(item)]:
            kind = type(opaque).__name__
            raise ChangesState(f"it holds `{name}`, a {kind} whose state cannot be watched")
        seen.add(id(item))
        for parent in self._parents[id(item)]:
            places = [place for place in self._places[id(parent)] if place.value is item]
            for place in places:
                if place.get() is item:
                    wire = _Tripwire(name, item, self.tripped)
                    place.set(wire)
                    stack.callback(lambda p=place, w=wire: p.get() is w and p.set(p.value))  # type: ignore[misc]
            if not places and id(parent) not in seen:
                self._hide(name, opaque, parent, stack, seen)

    @property
    def has_drawn(self) -> bool:
        """Whether Python's or NumPy's global generator has moved."""
        python, numpy = self._generators
        pairs = zip(numpy, np.random.get_state())
        return python != random.getstate() or not all(np.array_equal(*pair) for pair in pairs)

    def changed_places(self, but_in: Iterable[Any]) -> list[Place]:
        """Those that held something before, and now hold something else."""
        skipped = set(map(id, but_in))
        changed = [
            place
            for owner, places in self._places.items()
            for place in places
            if owner not in skipped
            and place.value is not MISSING
            and place.get() is not place.value
        ]
        for saved in self._lists:
            if id(saved.items) not in skipped:
                changed += saved.replaced_values()
        return changed

    def undo(self) -> None:
        """Put everything back as it was, and so take out what tracing left in it."""
        for restore in self._restorers:
            restore()
        for places in self._places.values():
            for place in places:
                if place.get() is not place.value:
                    place.set(place.value)
        random.setstate(self._generators[0])
        np.random.set_state(self._generators[1])
        torch.set_default_dtype(self._default_dtype)


Accessors = tuple[Callable[[], Any], Callable[[Any], None]]


def _entry(table: dict[Any, Any], key: Any) -> Accessors:
    def put(value: Any) -> None:
        if value is MISSING:
            del table[key]
        else:
            table[key] = value

    return lambda: dict.get(table, key, MISSING), put


def _item(items: Any, index: int) -> Accessors:
    return (
        lambda: items[index] if index < len(items) else MISSING,
        lambda value: items.__setitem__(index, value),
    )


def _slot(slot: types.MemberDescriptorType, item: Any) -> Accessors:
    return (
        lambda: objects.slot_value(slot, item),
        lambda value: slot.__delete__(item) if value is MISSING else slot.__set__(item, value),
    )


def _cell(cell: types.CellType) -> Accessors:
    def get() -> Any:
        try:
            return cell.cell_contents
        except ValueError:  # Not yet assigned.
            return MISSING

    def put(value: Any) -> None:
        if value is MISSING:
            del cell.cell_contents
        else:
            cell.cell_contents = value

    return get, put


def _class_attribute(kind: type, name: str) -> Accessors:
    return (
        lambda: vars(kind).get(name, MISSING),
        lambda value: delattr(kind, name) if value is MISSING else setattr(kind, name, value),
    )
