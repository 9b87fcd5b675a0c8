"""Tells an assertion from a branch: by giving Python each answer, and seeing whether it raises."""

import dis
import os
from types import FrameType

import torch

from shardweave import _torch
from shardweave.capture.obstacles import Assertion, Site
from shardweave.errors import CaptureError, ShardweaveError
from shardweave.ir import Node, aten

_MOST_OPERATORS = 64  # That may run between an answer and its exception, to word the message.
_TORCH_INTERNALS = os.path.join(os.path.dirname(torch.__file__), "_subclasses")
_OURS = os.path.dirname(os.path.dirname(__file__))


def wants_truth(node: Node) -> bool:
    if node.op is aten._local_scalar_dense.default:
        return next(node.refs()).meta.dtype is torch.bool
    shapes = {str(ref.meta.shape) for ref in node.refs()}
    return node.op is aten.equal.default and len(shapes) == 1


def site_of(frame: FrameType | None) -> Site:
    """Callers count, since one helper may serve an assertion here and a branch there."""
    while frame and _is_ours_or_dispatch(frame):
        frame = frame.f_back
    calls = []
    while frame and not frame.f_code.co_filename.startswith(_OURS):
        if _torch.module_called_in(frame) is not None:
            break
        calls.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(calls)


def _is_ours_or_dispatch(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return file.startswith((_OURS, os.path.dirname(torch.__file__)))


class Trial:
    """One answer at one site. From there on, only an exception may follow, and soon."""

    def __init__(self, site: Site, truth: bool, filler: int) -> None:
        """`filler` is given for any number that is read afterwards, as for a message."""
        self.site, self._truth, self._filler = site, truth, filler
        self.has_begun = self.has_filled = False
        self._operators = 0

    def begin(self) -> bool:
        self.has_begun = True
        return self._truth

    def count_operator(self) -> None:
        self._operators += self.has_begun
        if self._operators > _MOST_OPERATORS:
            raise CaptureError("it goes on")

    def answer(self, node: Node) -> int | float:
        if node.op is not aten._local_scalar_dense.default or wants_truth(node):
            self._operators = _MOST_OPERATORS + 1
            raise CaptureError("it branches again")
        self.has_filled = True
        is_float = next(node.refs()).meta.dtype.is_floating_point
        return float(self._filler) if is_float else self._filler

    def verdict(self, error: Exception) -> Assertion | None:
        """The assertion that has failed, if `error` comes from a `raise` or an `assert`."""
        innermost = error.__traceback__
        while innermost and innermost.tb_next:
            innermost = innermost.tb_next
        is_soon = self.has_begun and self._operators <= _MOST_OPERATORS
        if not (is_soon and innermost) or isinstance(error, ShardweaveError):
            return None
        code = innermost.tb_frame.f_code
        is_statement = dis.opname[code.co_code[innermost.tb_lasti]] == "RAISE_VARARGS"
        if not is_statement or code.co_filename.startswith((_TORCH_INTERNALS, _OURS)):
            return None
        # A message that quotes values would quote made-up ones.
        is_true = str(error) and not self.has_filled and "FakeTensor" not in str(error)
        return Assertion(not self._truth, type(error), f": {error}" if is_true else ".")
