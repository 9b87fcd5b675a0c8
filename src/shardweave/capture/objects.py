"""What kind of thing each Python object is to the guards, judged by its class."""

import array
import contextvars
import ctypes
import datetime
import enum
import functools
import io
import numbers
import re
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

Found = TypeVar("Found")


class Kind(enum.Enum):
    VALUE = enum.auto()  # Its `repr` says all.
    MODULE = enum.auto()
    TENSOR = enum.auto()
    ARRAY = enum.auto()  # Its bytes say all.
    MAPPING = enum.auto()
    COLLECTION = enum.auto()
    FUNCTION = enum.auto()
    CLASS = enum.auto()
    REFERENCE = enum.auto()  # It stands for other objects, as a bound method does.
    OPTIMIZER = enum.auto()
    RECORD = enum.auto()  # Its attributes say all.
    INERT = enum.auto()  # It holds nothing that a step could compute with.
    OPAQUE = enum.auto()  # It has state that cannot be seen, such as an iterator's position.


MISSING: Any = Kind.INERT  # What an unset variable holds. To the guards it is a plain value.
_VALUES = (
    *(numbers.Number, str, bytes, enum.Enum, PurePath, range, slice, np.generic, np.dtype),
    *(datetime.date, datetime.time, datetime.timedelta, re.Pattern, types.EllipsisType),
    *(torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
)
_METHODS = (types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType)
_REFERENCES = (
    *(*_METHODS, functools.partial, staticmethod, classmethod, property),
    *(weakref.ref, contextvars.ContextVar),
)
_BY_BASE: tuple[tuple[Any, Kind], ...] = (
    (_VALUES, Kind.VALUE),
    (nn.Module, Kind.MODULE),
    (Tensor, Kind.TENSOR),
    ((np.ndarray, bytearray, array.array, ctypes._SimpleCData), Kind.ARRAY),
    ((dict, types.MappingProxyType), Kind.MAPPING),
    ((list, tuple, set, frozenset, deque), Kind.COLLECTION),
    (types.FunctionType, Kind.FUNCTION),
    (type, Kind.CLASS),
    (_REFERENCES, Kind.REFERENCE),
    (torch.optim.Optimizer, Kind.OPTIMIZER),
    ((types.SimpleNamespace, threading.local, threading.Event), Kind.RECORD),
    ((types.ModuleType, types.CodeType, BaseException), Kind.INERT),
)
# Other threads and processes change these.
_SHARED = ("queue", "_queue", "multiprocessing", "concurrent", "asyncio")
_MACHINERY = (
    *("logging", "threading", "_thread", "_abc", "typing", "types", "_contextvars", "_functools"),
    *("torch.distributed", "torch.utils.data", "torch._", "shardweave"),
)
_IMMUTABLE_TYPE = 1 << 8


def _by_class(function: Callable[[type], Found]) -> Callable[[type], Found]:
    """`functools.cache`, whose own annotations take no class for hashable."""
    return functools.cache(function)


def _is_in(kind: type, modules: tuple[str, ...]) -> bool:
    name = str(kind.__module__)
    return any(name == m or name.startswith(m if m[-1] == "_" else f"{m}.") for m in modules)


@_by_class
def kind_of(kind: type) -> Kind:
    for bases, found in _BY_BASE:
        if issubclass(kind, bases):
            return found
    is_native = any(map(_is_native, kind.__mro__[:-1]))
    is_hidden = is_native or _is_in(kind, _MACHINERY)
    if _is_in(kind, _SHARED) or (is_hidden and issubclass(kind, Iterator)):
        return Kind.OPAQUE
    if is_native and hasattr(kind, "cache_info"):  # From `functools.cache`.
        return Kind.RECORD
    if not is_hidden:
        return Kind.RECORD
    is_code = hasattr(kind, "__get__") or any("__call__" in vars(base) for base in kind.__mro__)
    is_torchs = kind.__module__ == "torch"
    return Kind.INERT if is_code or is_torchs or _is_in(kind, _MACHINERY) else Kind.OPAQUE


def _is_native(kind: type) -> bool:
    """Whether the class is written in C, where it may keep state outside `__dict__`."""
    if kind.__module__ == "typing":
        return False
    constructor = vars(kind).get("__new__")
    return isinstance(constructor, types.BuiltinFunctionType) or bool(
        kind.__flags__ & _IMMUTABLE_TYPE
    )


def is_output(item: Any) -> bool:
    """A file that is only written, such as a log."""
    return isinstance(item, io.IOBase) and (item.closed or not item.readable())


@_by_class
def slots_of(kind: type) -> tuple[types.MemberDescriptorType, ...]:
    """Inherited and private ones too."""
    return tuple(
        member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if isinstance(member, types.MemberDescriptorType)
    )


def slot_value(slot: types.MemberDescriptorType, item: Any) -> Any:
    try:
        return slot.__get__(item)
    except AttributeError:
        return MISSING


def referents(item: Any) -> list[tuple[str, Any]]:
    """What an object of the kind `REFERENCE` stands for."""
    if isinstance(item, _METHODS):
        function = item.__func__ if isinstance(item, types.MethodType) else item.__name__
        return [("method", function), ("self", item.__self__)]
    if isinstance(item, functools.partial):
        return [("function", item.func), ("arguments", item.args), ("keywords", item.keywords)]
    if isinstance(item, weakref.ref):
        return [("referent", item())]
    if isinstance(item, contextvars.ContextVar):
        return [(item.name, item.get(None))]
    return [("function", item.fget if isinstance(item, property) else item.__func__)]
