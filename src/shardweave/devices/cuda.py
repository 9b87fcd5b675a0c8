"""An NVIDIA GPU: the host queues work on a stream, and NCCL moves the tensors."""

import math
import os
from collections.abc import Callable
from datetime import timedelta

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.devices.base import Device, Event

_HALVES = (torch.bfloat16, torch.float16)
_LARGEST_FLASH_HEAD = 256
_AMPERE = 8  # The first generation with bf16, TF32 and flash attention.


class Cuda(Device):
    """One GPU. Events are recorded on its current stream, and uploads never stop the host."""

    is_asynchronous = True
    process_group_backend = "cpu:gloo,cuda:nccl"
    compiler = "Triton"
    probe_side, probe_dtype, probe_bytes = 4096, torch.bfloat16, 2**28

    def __init__(self, place: torch.device) -> None:
        super().__init__(place)
        self._properties = torch.cuda.get_device_properties(place)
        # The GPU reads pinned memory when its queue reaches the copy, not when the host asks.
        with torch.cuda.device(place):  # Otherwise pinning takes memory on the first GPU.
            self._health = torch.ones((), dtype=torch.float64, device="cpu", pin_memory=True)

    def activate(self) -> None:
        torch.cuda.set_device(self.place)

    def model(self) -> str:
        return f"{self._properties.name} ({self._properties.multi_processor_count} SMs)"

    def serial_number(self) -> str | None:
        # NCCL lets ranks share a GPU if it takes them to be on different hosts.
        return f"{self._properties.uuid} {os.environ.get('NCCL_HOSTID', '')}"

    def record_event(self, timed: bool = False) -> Event:
        event = torch.cuda.Event(enable_timing=timed)
        event.record(torch.cuda.current_stream(self.place))
        return event

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.place)

    def upload(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu or tensor.layout is not torch.strided:
            return tensor.to(self.place)
        # Always a copy: pageable memory stops the host, and the caller may reuse pinned memory.
        staged = torch.empty_like(tensor, device="cpu", pin_memory=True)
        return staged.copy_(tensor).to(self.place, non_blocking=True)

    def poison(self) -> None:
        self._health.numpy()[...] = math.nan

    def health(self) -> Tensor:
        return self._health.to(self.place, non_blocking=True)

    def new_backend(
        self, store: _torch.Store, rank: int, size: int, timeout: timedelta
    ) -> _torch.Backend:
        return _torch.new_backend(store, rank, size, "nccl", timeout)

    def free_bytes(self, ranks_on_host: int) -> int:
        cached = torch.cuda.memory_reserved(self.place) - torch.cuda.memory_allocated(self.place)
        free, _ = torch.cuda.mem_get_info(self.place)
        return free + cached

    def peak_bytes(self, function: Callable[[], object]) -> int | None:
        torch.cuda.reset_peak_memory_stats(self.place)
        before = torch.cuda.memory_allocated(self.place)
        function()
        return torch.cuda.max_memory_allocated(self.place) - before

    def high_water_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self.place)

    def return_freed_memory(self) -> None:
        torch.cuda.empty_cache()

    @property
    def generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.place.index]

    def has_compiler(self) -> bool:
        return _torch.has_triton()

    def fill_for_timing(self, tensor: Tensor) -> Tensor:
        # On constants a GPU draws less power, and so keeps a higher clock than in training.
        return tensor.normal_(std=1 / 32) if tensor.element_size() > 1 else tensor.fill_(1 / 32)

    def add_rows(self, total: Tensor, rows: Tensor, terms: Tensor) -> Tensor:
        return total.index_put_((rows,), terms, accumulate=True)

    def add_product(
        self, total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype
    ) -> Tensor:
        widens = left.dtype in _HALVES and dtype == torch.float32
        if not (widens and _torch.HAS_WIDENING_PRODUCTS and self._properties.major >= _AMPERE):
            return super().add_product(total, left, right, dtype)
        if total is None:
            return torch.mm(left, right, out_dtype=dtype)
        return torch.addmm(total, left, right, out_dtype=dtype, out=total)

    def shares_attention_heads(self, query: Tensor, value: Tensor) -> bool:
        # Only flash attention and cuDNN take them. Otherwise torch uses its unfused path.
        return (
            query.dtype in _HALVES
            and self._properties.major >= _AMPERE
            and query.shape[-1] == value.shape[-1] <= _LARGEST_FLASH_HEAD
        )

    def prefers_bf16(self) -> bool:
        return bool(self._properties.major >= _AMPERE)

    def allow_tf32(self) -> bool:
        torch.set_float32_matmul_precision("high")
        return bool(self._properties.major >= _AMPERE)
