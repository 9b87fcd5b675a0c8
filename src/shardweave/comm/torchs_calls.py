"""The collectives that a user starts through `torch.distributed`, as seen from another thread."""

import contextlib
import ctypes
import os
import threading
import traceback
from datetime import timedelta
from types import FrameType

import torch
import torch.distributed as dist

from shardweave import _torch, devices
from shardweave.comm.diagnosis import TorchsCall
from shardweave.errors import RankError

_PACKAGE = os.path.dirname(dist.__file__) + os.sep
_NEED_EVERY_MEMBER = ("barrier", "all_reduce", "all_gather", "reduce_scatter", "all_to_all")
_UNUSED_TAG = 2**31 - 1


def counts() -> dict[str, int]:
    found = {}
    for group, name in _torch.process_group_names().items():
        with contextlib.suppress(RuntimeError):  # Not every backend counts.
            found[name] = _torch.collectives_started(group)
    return found


def current(frame: FrameType | None) -> TorchsCall | None:
    """The call that the thread at `frame` is in."""
    if frame is None or not frame.f_code.co_filename.startswith(_PACKAGE):
        return None
    function = frame.f_code.co_name
    # The variable is set once the collective has started, and so been counted.
    is_waiting = "work" in frame.f_locals and not frame.f_locals.get("async_op")
    if is_waiting and function.startswith(_NEED_EVERY_MEMBER):
        group = frame.f_locals.get("group") or dist.group.WORLD
        return TorchsCall(function, _torch.process_group_names().get(group))
    inside = (
        f for f, _ in traceback.walk_stack(frame) if f.f_code.co_filename.startswith(_PACKAGE)
    )
    names = [each.f_code.co_name for each in inside if each.f_code.co_name != "wrapper"]
    return TorchsCall(names[-1] if names else function, None)


def interrupt(fault: str) -> None:
    """Wake the main thread from such a call, and have it raise `fault` and not gloo's own error."""
    members = {"__module__": RankError.__module__, "__str__": lambda _: fault}
    error = type(RankError.__name__, (RankError,), members)
    main = ctypes.c_ulong(threading.main_thread().ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(main, ctypes.py_object(error))
    for backend in _torch.process_group_backends(devices.HOST.place):
        for peer in set(range(backend.size())) - {backend.rank()}:
            with contextlib.suppress(RuntimeError):  # Gloo drops its connections on a timeout.
                token = torch.empty(1, dtype=torch.uint8, device="cpu")
                backend.recv([token], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
