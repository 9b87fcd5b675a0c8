"""Why a trace failed, and so whether the step runs eagerly or stops with an error.

The class of the exception decides: after a `Fatal` the step stops, and after any other
`CaptureError` it may run eagerly.
"""

import functools
import os
import traceback
from collections.abc import Sequence

import torch

from shardweave import _torch
from shardweave.errors import CaptureError, ShardweaveError, user_line

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
# An error whose text has one of these words would not be raised with real tensors.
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
    """The step has effects in Python, so it cannot be captured, nor can its blocks be recomputed."""


class FirstCall(ChangesState):
    """The step sets something up. Once it has run for real, it may be captured."""


class Fatal(CaptureError):
    """Running eagerly would not help."""


class Stale(Fatal):
    """Steps have run a graph that no longer matched the user's Python."""


def located(
    kind: type[CaptureError],
    reason: str,
    loss_fn: object,
    stack: Sequence[traceback.FrameSummary] = (),
) -> CaptureError:
    """An error that names the user's line in `stack`, or else the first line of `loss_fn`."""
    if code := getattr(loss_fn, "__code__", None):
        stack = [
            traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name),
            *stack,
        ]
    return kind(f"The step cannot be captured at {user_line(stack)}: {reason}.")


def explained(
    error: Exception, loss_fn: object, stack: Sequence[traceback.FrameSummary]
) -> Exception:
    """The exception to raise for one that ended a trace. `stack` is the failed operator's, if any."""
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, CaptureError):
        return located(type(error), str(error), loss_fn, stack or frames)
    if isinstance(error, ShardweaveError):
        return error
    if isinstance(error, _torch.DATA_DEPENDENT):
        reason = f"what runs next depends on a tensor's values ({error.func})"
        return located(CaptureError, reason, loss_fn, stack)
    if _is_caused_by_tracing(error, frames):
        first_line = next(iter(str(error).strip().splitlines()), "")
        reason = f"it needs real tensors ({type(error).__name__}: {first_line})"
        return located(CaptureError, reason, loss_fn, frames)
    return fatal(
        type(error), f"The step raised {type(error).__name__} at {user_line(frames)}: {error}"
    )


def _is_caused_by_tracing(error: Exception, frames: Sequence[traceback.FrameSummary]) -> bool:
    """False for a mistake that would raise with real tensors, in one process, too."""
    if isinstance(error, _torch.UNTRACEABLE) or type(error).__module__.startswith("torch._"):
        return True
    if any(word in str(error).lower() for word in _ABOUT_TRACING):
        return True
    is_inside = frames[-1].filename.startswith((_OUR_FOLDER, _TORCH_FOLDER))
    # These are how torch refuses shapes, indices and arguments.
    is_bad_argument = type(error) in (RuntimeError, ValueError, IndexError, TypeError)
    is_lookup = isinstance(error, AttributeError) and frames[-1].name == "__getattr__"
    return is_inside and not is_bad_argument and not is_lookup


def fatal(kind: type[Exception], text: str) -> Exception:
    """A `Fatal` that is also of the class `kind`, or else of its nearest built-in base."""
    builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    for base in (kind, builtin):
        try:
            combined = _fatal_subclass(base)
            return combined.__new__(combined, text)  # Its `__init__` may want other arguments.
        except TypeError:  # Not every class can be derived from.
            continue
    return Fatal(text)


@functools.cache
def _fatal_subclass(kind: type[Exception]) -> type[Fatal]:
    members = {"__module__": CaptureError.__module__, "__str__": BaseException.__str__}
    return type(CaptureError.__name__, (Fatal, kind), members)
