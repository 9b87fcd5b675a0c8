"""The collectives that a user starts through `torch.distributed`, as seen from another thread."""

import contextlib
import ctypes
import os
import threading
import traceback
from types import FrameType

import torch.distributed as dist

from shardweave import _torch, devices
from shardweave.comm import gloo
from shardweave.comm.diagnosis import UserCall
from shardweave.errors import RankError

_PACKAGE = os.path.dirname(dist.__file__) + os.sep
_NEED_EVERY_MEMBER = ("barrier", "all_reduce", "all_gather", "reduce_scatter", "all_to_all")


def counts() -> dict[str, int]:
    """For each of torch's process groups, by name, how many collectives this rank has started."""
    found = {}
    for group, name in _torch.process_group_names().items():
        with contextlib.suppress(RuntimeError):  # Not every backend counts.
            found[name] = _torch.collectives_started(group)
    return found


def current(frame: FrameType | None) -> UserCall | None:
    """The call into `torch.distributed` that a thread is in, given its innermost frame."""
    if frame is None or not frame.f_code.co_filename.startswith(_PACKAGE):
        return None
    function = frame.f_code.co_name
    # Torch assigns its local `work` once the collective has started, and so has been counted.
    is_waiting = "work" in frame.f_locals and not frame.f_locals.get("async_op")
    if is_waiting and function.startswith(_NEED_EVERY_MEMBER):
        group = frame.f_locals.get("group") or dist.group.WORLD
        return UserCall(function, _torch.process_group_names().get(group) if group else None)
    for caller, _ in traceback.walk_stack(frame):  # The outermost is the one that the user called.
        code = caller.f_code
        if code.co_filename.startswith(_PACKAGE) and code.co_name != "wrapper":
            function = code.co_name
    return UserCall(function, None)


def interrupt(fault: str) -> None:
    """Wake the main thread from such a call, and have it raise `fault` and not gloo's own error."""
    # Only a class can be raised in another thread, so this one has the message built in.
    members = {"__module__": RankError.__module__, "__str__": lambda _: fault}
    error = type(RankError.__name__, (RankError,), members)
    main = ctypes.c_ulong(threading.main_thread().ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(main, ctypes.py_object(error))
    for backend in _torch.process_group_backends(devices.HOST.place):
        gloo.disconnect(backend, set(range(backend.size())) - {backend.rank()})
