"""Puts the user's Python state back after a trace, and hides what cannot be put back.

Tracing runs the user's code on fake tensors, so whatever that code changes must be undone. State
that cannot be copied, such as an iterator's position, is replaced by a tripwire meanwhile.
"""

import contextlib
import random
import threading
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from shardweave.capture import objects, on_use
from shardweave.capture.failures import ChangesState
from shardweave.capture.objects import MISSING, Child, Kind

Key = TypeVar("Key")


class Place(NamedTuple):
    """One variable, attribute or entry. `MISSING` stands for its being unset."""

    name: str
    get: Callable[[], object]
    set: Callable[[object], None]
    value: object  # What it held before the trace.

    @property
    def has_changed(self) -> bool:
        return self.get() is not self.value


class _Accessors(NamedTuple):
    get: Callable[[], object]
    set: Callable[[object], None]


class _Opaque(NamedTuple):
    """An object whose state cannot be watched, and what error messages call it."""

    name: str
    item: object

    def __str__(self) -> str:
        return f"`{self.name}`, a {type(self.item).__name__} whose state cannot be watched"


class _SavedList(NamedTuple):
    """A list or deque, and a copy. It may be long, so a plain value gets a `Place` once replaced."""

    items: list[object] | deque[object]
    before: list[object]

    def replaced_values(self) -> Iterator[Place]:
        for index, (new, old) in enumerate(zip(self.items, self.before)):
            if new is not old and _is_plain_value(old):
                yield Place(_label(index), *_item(self.items, index), old)


def _is_plain_value(item: object) -> bool:
    return objects.kind_of(type(item)) is Kind.VALUE


def _label(name: object) -> str:
    return name if isinstance(name, str) else f"[{name}]"


class _Tripwire:
    """Stands in for an object during a trace, and raises when the tracing thread uses it.

    Other threads, such as a data loader's, reach the real object. `failures` recognises this
    class's name in the text of an error.
    """

    def __init__(self, replaced: _Opaque, tripped: list[ChangesState]) -> None:
        thread = threading.get_ident()

        def use() -> object:
            if threading.get_ident() != thread:
                return replaced.item
            # Recorded as well as raised, because the user's code may catch it.
            tripped.append(ChangesState(f"it uses {replaced}"))
            raise tripped[-1]

        vars(self)["_use"] = use

    def __getattr__(self, name: str) -> Any:
        return getattr(self._use(), name)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._use()(*args, **kwargs)

    def __iter__(self) -> object:
        return iter(self._use())

    def __next__(self) -> object:
        return next(self._use())

    def __len__(self) -> int:
        return len(self._use())

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, key: object) -> object:
        return self._use()[key]


class _WatchedGroups(list[object]):
    """An optimizer's `param_groups`, which record whether they are read.

    A scheduler changes them at most steps, so they are guarded only if the step reads them.
    """

    is_read = False

    def __getitem__(self, index: Any) -> Any:
        self.is_read = True
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[object]:
        self.is_read = True
        return super().__iter__()


class Journal:
    """The user's Python state as it was before a trace.

    A `guards.Snapshot` fills it, by calling `note` for each object that it walks. It also saves
    Python's and NumPy's global generators and torch's default dtype. `undo` may be called any
    number of times, and always goes back to that same state.
    """

    def __init__(self) -> None:
        self.optimizers_read: list[torch.optim.Optimizer] = []
        self.tripped: list[ChangesState] = []  # What tripwires have raised.
        self._restorers: list[Callable[[], None]] = []
        self._places: dict[int, list[Place]] = defaultdict(list)  # By the `id` of their owner.
        self._lists: list[_SavedList] = []
        self._parents: dict[int, list[object]] = defaultdict(list)  # By the `id` of the child.
        self._opaque: list[_Opaque] = []
        self._optimizers: list[torch.optim.Optimizer] = []
        self._python_random_state = random.getstate()
        self._numpy_random_state = np.random.get_state()
        self._default_dtype = torch.get_default_dtype()

    def note(self, name: object, item: Any, kind: Kind, children: Sequence[Child]) -> None:
        """Save the state of one of the user's objects, whose type `kind` tells."""
        for _, child in children:
            self._parents[id(child)].append(item)
        if kind is Kind.OPAQUE and not objects.is_output(item):
            self._opaque.append(_Opaque(_label(name), item))
        elif kind is Kind.OPTIMIZER:
            self._optimizers.append(item)
            for group in item.param_groups:
                self._save_dict(item, group)
        elif kind is Kind.ARRAY:
            self._save_array(np.asarray(item))
        elif kind is Kind.CLASS:
            self._save_class(item, [str(key) for key, _ in children])
        elif kind is Kind.FUNCTION:
            self._save_attributes(item)
            for variable, cell in zip(item.__code__.co_freevars, item.__closure__ or ()):
                self._save(item, variable, _cell(cell))
        elif kind in (Kind.MODULE, Kind.MAPPING, Kind.COLLECTION, Kind.RECORD):
            if isinstance(item, dict):
                self._save_dict(item, item)
            elif isinstance(item, list | deque | set):
                self._save_collection(item)
            self._save_attributes(item)

    def note_globals(
        self,
        function: types.FunctionType,
        scopes: Iterable[dict[str, object]],
        names: Iterable[str],
    ) -> None:
        """Save each of `names` in each of `scopes`, since `function` may assign to it."""
        for scope in scopes:
            for name in names:
                self._save(function, name, _entry(scope, name))

    def _save(self, owner: object, name: str | int, accessors: _Accessors) -> None:
        place = Place(_label(name), accessors.get, accessors.set, accessors.get())
        self._places[id(owner)].append(place)

    def _save_attributes(self, item: object) -> None:
        state = getattr(item, "__dict__", None)
        if isinstance(state, dict):
            self._save_dict(item, state)
        for slot in objects.slots_of(type(item)):
            self._save(item, slot.__name__, _slot(slot, item))

    def _save_collection(self, items: list[object] | deque[object] | set[object]) -> None:
        before = list(items)

        def restore() -> None:
            if len(items) == len(before) and all(new is old for new, old in zip(items, before)):
                return
            items.clear()
            if isinstance(items, set):
                items.update(before)
            else:
                items.extend(before)

        self._restorers.append(restore)
        if not isinstance(items, set):
            self._lists.append(_SavedList(items, before))
            for index, value in enumerate(before):
                if not _is_plain_value(value):  # A tripwire may have to replace it.
                    self._save(items, index, _item(items, index))

    def _save_dict(self, owner: object, table: dict[Key, object]) -> None:
        keys = set(table)

        def drop_new_keys() -> None:
            for key in table.keys() - keys:
                del table[key]

        self._restorers.append(drop_new_keys)
        for key in list(table):
            self._save(owner, key if isinstance(key, str | int) else "a dict", _entry(table, key))

    def _save_class(self, cls: type, names: Sequence[str]) -> None:
        """Save inherited attributes on `cls` too: `Derived.count += 1` creates one there."""
        for base in cls.__mro__:
            for name in names:
                if base is cls or name in vars(base):
                    self._save(cls, name, _class_attribute(base, name))

    def _save_array(self, values: NDArray[np.generic]) -> None:
        if values.flags.writeable:
            before = values.copy()
            self._restorers.append(lambda: np.copyto(values, before))

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """In here the first use of an opaque object raises, and reads of optimizers are recorded."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(on_use.tracing())
            for opaque in self._opaque:
                self._hide(opaque, opaque.item, stack, set())
            for optimizer in self._optimizers:
                stack.enter_context(self._watching(optimizer))
            yield

    @contextlib.contextmanager
    def _watching(self, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        groups = optimizer.param_groups
        watched = _WatchedGroups(groups)
        vars(optimizer)["param_groups"] = watched
        try:
            yield
        finally:
            vars(optimizer)["param_groups"] = groups
            if watched.is_read and optimizer not in self.optimizers_read:
                self.optimizers_read.append(optimizer)

    def _hide(
        self, opaque: _Opaque, item: object, stack: contextlib.ExitStack, seen: set[int]
    ) -> None:
        """Put a tripwire wherever `item` is, which is `opaque` or something that holds it.

        Where the parent cannot be changed, as a tuple cannot, hide the parent instead.
        """
        if not self._parents[id(item)]:
            raise ChangesState(f"it holds {opaque}")
        seen.add(id(item))
        for parent in self._parents[id(item)]:
            places = [place for place in self._places[id(parent)] if place.value is item]
            for place in places:
                if not place.has_changed:
                    tripwire = _Tripwire(_Opaque(opaque.name, item), self.tripped)
                    place.set(tripwire)
                    stack.callback(_remove_tripwire, place, tripwire)
            if not places and id(parent) not in seen:
                self._hide(opaque, parent, stack, seen)

    @property
    def has_drawn(self) -> bool:
        """Whether Python's or NumPy's global generator has moved."""
        if random.getstate() != self._python_random_state:
            return True
        pairs = zip(self._numpy_random_state, np.random.get_state())
        return not all(np.array_equal(old, new) for old, new in pairs)

    def changed_places(self, except_in: Iterable[object]) -> list[Place]:
        """The places that were set before and now hold something else, outside of `except_in`."""
        skipped = set(map(id, except_in))
        changed: list[Place] = []
        for owner, places in self._places.items():
            if owner not in skipped:
                changed += (p for p in places if p.value is not MISSING and p.has_changed)
        for saved in self._lists:
            if id(saved.items) not in skipped:
                changed += saved.replaced_values()
        return changed

    def undo(self) -> None:
        """Put everything back as it was, which also removes the trace's fake tensors."""
        for restore in self._restorers:
            restore()
        for places in self._places.values():
            for place in places:
                if place.has_changed:
                    place.set(place.value)
        random.setstate(self._python_random_state)
        np.random.set_state(self._numpy_random_state)
        torch.set_default_dtype(self._default_dtype)


def _remove_tripwire(place: Place, tripwire: _Tripwire) -> None:
    if place.get() is tripwire:  # If the step has assigned to the place, that must still show.
        place.set(place.value)


def _entry(table: dict[Key, object], key: Key) -> _Accessors:
    def put(value: object) -> None:
        if value is MISSING:
            del table[key]
        else:
            table[key] = value

    return _Accessors(lambda: dict.get(table, key, MISSING), put)


def _item(items: list[object] | deque[object], index: int) -> _Accessors:
    def put(value: object) -> None:
        items[index] = value

    return _Accessors(lambda: items[index] if index < len(items) else MISSING, put)


def _slot(slot: types.MemberDescriptorType, item: object) -> _Accessors:
    def put(value: object) -> None:
        if value is MISSING:
            slot.__delete__(item)
        else:
            slot.__set__(item, value)

    return _Accessors(lambda: objects.slot_value(slot, item), put)


def _cell(cell: types.CellType) -> _Accessors:
    def get() -> object:
        try:
            return cell.cell_contents
        except ValueError:  # Not yet assigned.
            return MISSING

    def put(value: object) -> None:
        if value is MISSING:
            del cell.cell_contents
        else:
            cell.cell_contents = value

    return _Accessors(get, put)


def _class_attribute(cls: type, name: str) -> _Accessors:
    def put(value: object) -> None:
        if value is MISSING:
            delattr(cls, name)
        else:
            setattr(cls, name, value)

    return _Accessors(lambda: vars(cls).get(name, MISSING), put)
