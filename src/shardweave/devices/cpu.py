"""A CPU: work is done by the time a call returns, and ranks of one host share its memory."""

import contextlib
import functools
import os
import platform
import resource
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.devices import allocator, containers
from shardweave.devices.base import Device, Event

# Sums of larger made-up values drive exponentials into denormals, on which a CPU is slow.
_SMALL = 1 / 32
# On AMD, MKL takes up to ten times as long for so few columns as for so few rows.
_NARROW = range(2, 16)


class HostEvent:
    """An event on a device that has no queue: it is complete as soon as it is recorded."""

    def __init__(self) -> None:
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        return None

    def elapsed_time(self, end: "HostEvent", /) -> float:
        return 1e3 * (end._seconds - self._seconds)


class Cpu(Device):
    """The host's processors. The ranks of a host each count on an equal share of its memory."""

    is_asynchronous = False
    process_group_backend = "gloo"
    compiler = "C++ compiler (install g++, or set CXX)"
    probe_side, probe_dtype, probe_bytes = 512, torch.float32, 2**25

    def activate(self) -> None:
        allocator.keep_freed_pages()

    def model(self) -> str:
        return f"CPU of {platform.node()}"

    def specification(self) -> str:
        lines = _processor_report().splitlines()
        named = {line for line in lines if line.startswith(("model", "cpu family", "CPU part"))}
        return f"{sorted(named)} {torch.backends.cpu.get_cpu_capability()} {os.cpu_count()}"

    def record_event(self, timed: bool = False) -> Event:
        return HostEvent()

    def synchronize(self) -> None:
        return None

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = super().empty(shape, dtype)
        if tensor.nbytes > allocator.LARGEST_KEPT:
            allocator.ask_for_huge_pages(tensor.data_ptr(), tensor.nbytes)
        return tensor

    def free_bytes(self, ranks_on_host: int) -> int:
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if (report := Path("/proc/meminfo")).exists():
            available = 1024 * int(report.read_text().split("MemAvailable:")[1].split()[0])
        return min([available, *containers.free_bytes()]) // ranks_on_host

    def peak_bytes(self, function: Callable[[], object]) -> int | None:
        return _torch.peak_cpu_bytes(function)

    def high_water_bytes(self) -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def return_freed_memory(self) -> None:
        allocator.return_freed_pages()

    @property
    def generator(self) -> torch.Generator:
        return torch.default_generator

    def has_compiler(self) -> bool:
        names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]
        return any(map(shutil.which, names))

    def fill_for_timing(self, tensor: Tensor) -> Tensor:
        return tensor.fill_(_SMALL)

    def add_rows(self, total: Tensor, rows: Tensor, terms: Tensor) -> Tensor:
        return total.index_add_(0, rows, terms)

    def differ(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.tensor(not torch.equal(first, second), device=self.place)

    def shares_attention_heads(self, query: Tensor, value: Tensor) -> bool:
        return True

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None
    ) -> tuple[Tensor, Tensor]:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        out, logsumexp = kernel(query, key, value, 0.0, is_causal, scale=scale)
        return out, logsumexp

    def attention_gradients(
        self, tensors: Sequence[Tensor], is_causal: bool, scale: float | None
    ) -> Sequence[Tensor]:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        return list(kernel(*tensors, 0.0, is_causal, scale=scale))

    def prefers_onednn(self) -> bool:
        """Torch's MKL has slower code for AMD. No timing decides this, so a run repeats exactly."""
        onednn = torch.backends.mkldnn
        return bool(onednn.is_available() and onednn.enabled and _is_amd_with_avx512())

    def prefers_transposed(self, shape: Sequence[int], dtype: torch.dtype) -> bool:
        rows, columns = shape
        is_narrow = columns in _NARROW and rows >= 8 * _NARROW.stop
        return is_narrow and dtype == torch.float32 and _is_amd_with_avx512()


@functools.cache
def _processor_report() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/cpuinfo").read_text()
    return ""


def _is_amd_with_avx512() -> bool:
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return (
        has_avx512 and torch.backends.mkl.is_available() and "AuthenticAMD" in _processor_report()
    )
