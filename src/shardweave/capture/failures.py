"""Why a trace ended, and so whether the step runs eagerly or stops with an error."""

import functools
import os
import traceback
from collections.abc import Sequence
from typing import Any

import torch

from shardweave import _torch
from shardweave.errors import CaptureError, ShardweaveError, user_line

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCHS = os.path.dirname(torch.__file__) + os.sep
_ABOUT_TRACING = (
    "fake",
    "tensor subclass",
    "data pointer",
    "meta",
    "symint",
    "_tripwire",
    "dynamo",
)


class ChangesState(CaptureError):
    """The step has effects in Python, so its parts cannot be run twice either."""


class FirstCall(ChangesState):
    """The step sets something up. Once it has run for real, it may be captured."""


class Fatal(CaptureError):
    """Running eagerly would not help."""


class Stale(Fatal):
    """Steps have run a graph that no longer held."""


def located(
    kind: type[CaptureError],
    reason: str,
    loss_fn: Any,
    stack: Sequence[traceback.FrameSummary] = (),
) -> CaptureError:
    """If `stack` has no line of the user's, that of `loss_fn` is named."""
    if code := getattr(loss_fn, "__code__", None):
        stack = [
            traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name),
            *stack,
        ]
    return kind(f"The step cannot be captured at {user_line(stack)}: {reason}.")


def explained(error: Exception, loss_fn: Any, stack: Sequence[traceback.FrameSummary]) -> Exception:
    """`stack` is that of the operator that failed, if one did."""
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, CaptureError):
        return located(type(error), str(error), loss_fn, stack or frames)
    if isinstance(error, ShardweaveError):
        return error
    if isinstance(error, _torch.DATA_DEPENDENT):
        reason = f"what runs next depends on a tensor's values ({error.func})"
        return located(CaptureError, reason, loss_fn, stack)
    said = f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
    if _comes_of_tracing(error, frames):
        return located(CaptureError, f"it needs real tensors ({said})", loss_fn, frames)
    return _fatal(error, f"The step raised {type(error).__name__} at {user_line(frames)}: {error}")


def _comes_of_tracing(error: Exception, frames: Sequence[traceback.FrameSummary]) -> bool:
    """Or else the step would raise it in one process too."""
    if isinstance(error, _torch.UNTRACEABLE) or type(error).__module__.startswith("torch._"):
        return True
    if any(word in str(error).lower() for word in _ABOUT_TRACING):
        return True
    is_inside = frames[-1].filename.startswith((_OURS, _TORCHS))
    # These are how torch refuses shapes, indices and arguments.
    is_complaint = type(error) in (RuntimeError, ValueError, IndexError, TypeError)
    is_lookup = isinstance(error, AttributeError) and frames[-1].name == "__getattr__"
    return is_inside and not is_complaint and not is_lookup


def _fatal(error: Exception, text: str) -> Exception:
    """It is still caught by a handler for the built-in class of the original."""
    builtin = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    for base in (type(error), builtin):
        try:
            return _both(base).__new__(_both(base), text)
        except TypeError:  # Not every class can be derived from.
            continue
    return Fatal(text)


@functools.cache
def _both(kind: type[Exception]) -> type[Fatal]:
    members = {"__module__": CaptureError.__module__, "__str__": BaseException.__str__}
    return type(CaptureError.__name__, (Fatal, kind), members)
