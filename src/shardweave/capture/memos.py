"""Keeps `functools.cache` from handing a trace's fake tensors to whoever calls next."""

import functools
import gc
import sys
import weakref
from typing import Any

from shardweave import _torch

_MEMO = type(functools.cache(id))


class _Memos:
    """All memoised functions. Searching the heap takes longer than a trace, so it is done rarely."""

    def __init__(self) -> None:
        self._found: weakref.WeakSet[Any] = weakref.WeakSet()
        self._other_references = -1

    def _count_other_references(self) -> int:
        """Each instance refers to its class, so this number grows when one is made."""
        return sys.getrefcount(_MEMO) - len(self._found)

    def current(self) -> list[Any]:
        if self._count_other_references() != self._other_references:
            self._found.update(each for each in gc.get_referrers(_MEMO) if type(each) is _MEMO)
            self._other_references = self._count_other_references()
        return list(self._found)


_memos = _Memos()


def clear_those_with_fakes() -> None:
    for memo in _memos.current():
        is_torchs = str(memo.__module__).startswith(("torch.", "sympy."))
        if not is_torchs and memo.cache_info().currsize and _holds_fake(memo, depth=4):
            memo.cache_clear()


def _holds_fake(item: Any, depth: int) -> bool:
    members = gc.get_referents(item)
    return any(isinstance(each, _torch.FakeTensor) for each in members) or any(
        _holds_fake(each, depth - 1)
        for each in members
        if depth and type(each) in (dict, tuple, list)
    )
