"""Keeps `functools.cache` from handing a trace's fake tensors to whoever calls next."""

import functools
import gc
import sys
import weakref
from typing import TYPE_CHECKING

from shardweave import _torch

if TYPE_CHECKING:
    _Memo = functools._lru_cache_wrapper[object]

_MEMO = type(functools.cache(id))


class _Memos:
    """Weak references to every memoised function in the process.

    Searching the heap takes longer than a trace, so it is done only when there may be a new one.
    """

    def __init__(self) -> None:
        self._found: weakref.WeakSet[_Memo] = weakref.WeakSet()
        self._other_references = -1

    def _count_other_references(self) -> int:
        """Each instance refers to its class, so this number grows when one is made."""
        return sys.getrefcount(_MEMO) - len(self._found)

    def current(self) -> "list[_Memo]":
        if self._count_other_references() != self._other_references:
            self._found.update(each for each in gc.get_referrers(_MEMO) if type(each) is _MEMO)
            self._other_references = self._count_other_references()
        return list(self._found)


_memos = _Memos()


def clear_those_with_fakes() -> None:
    """Empty each cache that holds a fake tensor, except torch's and sympy's own."""
    for memo in _memos.current():
        is_torchs = str(memo.__module__).startswith(("torch.", "sympy."))
        if not is_torchs and memo.cache_info().currsize and _holds_fake(memo, depth=4):
            memo.cache_clear()


def _holds_fake(item: object, depth: int) -> bool:
    """Whether `item` refers to a fake tensor through at most `depth` built-in containers."""
    members = gc.get_referents(item)
    if any(isinstance(each, _torch.FakeTensor) for each in members):
        return True
    if depth == 0:
        return False
    containers = (each for each in members if type(each) in (dict, tuple, list))
    return any(_holds_fake(each, depth - 1) for each in containers)
