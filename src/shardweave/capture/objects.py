"""Classifies Python objects for the guards and the journal.

An object's `Kind` depends only on its class, so it is computed once per class.
"""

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
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from shardweave.capture.on_use import WatchedOnUse

Result = TypeVar("Result")
# A name or an index, and what an object holds under it. A plain tuple: guards make many per step.
Child = tuple[object, object]


class Kind(enum.Enum):
    """Where an object keeps its state, and so how the guards compare it."""

    VALUE = enum.auto()  # Immutable, and compared by its `repr`.
    MODULE = enum.auto()
    TENSOR = enum.auto()
    ARRAY = enum.auto()  # Compared by its bytes.
    MAPPING = enum.auto()
    COLLECTION = enum.auto()
    FUNCTION = enum.auto()
    CLASS = enum.auto()
    REFERENCE = enum.auto()  # It stands for other objects, as a bound method does.
    OPTIMIZER = enum.auto()
    RECORD = enum.auto()  # Compared by its attributes.
    INERT = enum.auto()  # It holds nothing that a step could compute with.
    OPAQUE = enum.auto()  # It has state that cannot be seen, such as an iterator's position.


# What an unset variable holds. Any enum member would do: the guards take it for a plain value.
MISSING: object = Kind.INERT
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
_BY_BASE: tuple[tuple[type | tuple[type, ...], Kind], ...] = (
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
    ((types.SimpleNamespace, threading.local, threading.Event, WatchedOnUse), Kind.RECORD),
    ((types.ModuleType, types.CodeType, BaseException), Kind.INERT),
)
# Other threads and processes change the objects of these modules.
_CONCURRENT = ("queue", "_queue", "multiprocessing", "concurrent", "asyncio")
# The guards do not look inside the objects of these modules. A final "_" makes a name a prefix.
_INFRASTRUCTURE = (
    *("logging", "threading", "_thread", "_abc", "typing", "types", "_contextvars", "_functools"),
    *("torch.distributed", "torch.utils.data", "torch._", "shardweave"),
)
_IMMUTABLE_TYPE = 1 << 8  # CPython's Py_TPFLAGS_IMMUTABLETYPE.


def _cached_by_class(function: Callable[[type], Result]) -> Callable[[type], Result]:
    """`functools.cache`, typed so that mypy accepts a class as the hashable argument."""
    return functools.cache(function)


def _is_defined_in(cls: type, modules: tuple[str, ...]) -> bool:
    name = str(cls.__module__)
    prefixes = tuple(module if module.endswith("_") else f"{module}." for module in modules)
    return name in modules or name.startswith(prefixes)


@_cached_by_class
def kind_of(cls: type) -> Kind:
    for bases, kind in _BY_BASE:
        if issubclass(cls, bases):
            return kind
    is_native = any(map(_is_native, cls.__mro__[:-1]))
    is_infrastructure = _is_defined_in(cls, _INFRASTRUCTURE)
    is_hidden = is_native or is_infrastructure
    if _is_defined_in(cls, _CONCURRENT) or (is_hidden and issubclass(cls, Iterator)):
        return Kind.OPAQUE
    if is_native and hasattr(cls, "cache_info"):  # From `functools.cache`.
        return Kind.RECORD
    if not is_hidden:
        return Kind.RECORD
    is_code = hasattr(cls, "__get__") or any("__call__" in vars(base) for base in cls.__mro__)
    if is_code or is_infrastructure or cls.__module__ == "torch":
        return Kind.INERT
    return Kind.OPAQUE


def _is_native(cls: type) -> bool:
    """Whether the class is written in C, where it may keep state outside `__dict__`."""
    if cls.__module__ == "typing":
        return False
    has_native_new = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return has_native_new or bool(cls.__flags__ & _IMMUTABLE_TYPE)


def is_output(item: object) -> bool:
    """Whether it is a file that cannot be read, such as a log."""
    return isinstance(item, io.IOBase) and (item.closed or not item.readable())


@_cached_by_class
def slots_of(cls: type) -> tuple[types.MemberDescriptorType, ...]:
    """The descriptors of all of a class's `__slots__`, inherited and private ones too."""
    return tuple(
        member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if isinstance(member, types.MemberDescriptorType)
    )


def slot_value(slot: types.MemberDescriptorType, item: object) -> object:
    try:
        return slot.__get__(item)
    except AttributeError:
        return MISSING


def referents(item: object) -> list[Child]:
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
    if isinstance(item, property):
        return [("function", item.fget)]
    assert isinstance(item, (staticmethod, classmethod))
    return [("function", item.__func__)]
