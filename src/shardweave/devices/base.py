"""What shardweave needs of a device."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import ClassVar, Protocol, Self

import torch
from torch import Tensor

from shardweave import _torch


def transposed_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for which the library is asked with rows and columns exchanged."""
    return torch.mm(right.t(), left.t()).t().contiguous()


class Event(Protocol):
    """A point in a device's queue of work, as `torch.cuda.Event` is."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...

    def elapsed_time(self, end: Self, /) -> float:
        """In milliseconds."""


class Device(ABC):
    """One rank's device: its queue, its memory, its collectives and its kernels.

    There is one object for each device (see `devices.of`), so it can be a key. The defaults here
    suit a device that has finished its work when a call returns.
    """

    # Whether the host only queues work. Collectives then follow NCCL's rules: they match by order
    # alone, `wait()` may return before they end, and reading a value stops the host.
    is_asynchronous: ClassVar[bool]
    process_group_backend: ClassVar[str]
    compiler: ClassVar[str]  # What Inductor needs, for messages.
    # A product and a copy that are large enough to show the device's full speed.
    probe_side: ClassVar[int]
    probe_dtype: ClassVar[torch.dtype]
    probe_bytes: ClassVar[int]

    def __init__(self, place: torch.device) -> None:
        self.place = place
        self._is_poisoned = False

    @abstractmethod
    def activate(self) -> None:
        """Make this the calling thread's device."""

    @abstractmethod
    def model(self) -> str:
        """Equal for devices that are equally fast, and draw the same numbers from one seed."""

    @abstractmethod
    def specification(self) -> str:
        """What can change under the same `model`, and with it the speed."""

    def serial_number(self) -> str | None:
        """What identifies the device, if two ranks must not share it. Otherwise None."""
        return None

    # The queue

    @abstractmethod
    def record_event(self, timed: bool = False) -> Event: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until all queued work is done."""

    def upload(self, tensor: Tensor) -> Tensor:
        """`tensor` on this device, without waiting for the queue."""
        return tensor.to(self.place)

    def poison(self) -> None:
        """From any thread: turn `health` to NaN, even where it is already queued."""
        self._is_poisoned = True

    def health(self) -> Tensor:
        """1, or NaN if collectives were aborted, and so left junk, before the queue got here."""
        value = math.nan if self._is_poisoned else 1.0
        return torch.full((), value, dtype=torch.float64, device=self.place)

    def new_backend(
        self, store: _torch.Store, rank: int, size: int, timeout: timedelta
    ) -> _torch.Backend:
        """A communicator for this device's tensors."""
        return _torch.new_backend(store, rank, size, "gloo", timeout)

    # Memory

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """For what has a weight's size, and is made anew in every step."""
        return torch.empty(shape, dtype=dtype, device=self.place)

    @abstractmethod
    def free_bytes(self, ranks_on_host: int) -> int:
        """What this rank can still allocate."""

    @abstractmethod
    def peak_bytes(self, function: Callable[[], object]) -> int | None:
        """The most that `function` has allocated at once, or None if that cannot be measured."""

    @abstractmethod
    def high_water_bytes(self) -> int:
        """The most that this process has held."""

    @abstractmethod
    def return_freed_memory(self) -> None:
        """Give back to the system what the allocator keeps for reuse."""

    # Kernels

    @property
    @abstractmethod
    def generator(self) -> torch.Generator: ...

    @property
    def generators(self) -> list[torch.Generator]:
        """The host's, and the device's if that is another."""
        return list(dict.fromkeys([torch.default_generator, self.generator]))

    @contextlib.contextmanager
    def keeping_random_state(self) -> Iterator[None]:
        """Restore the generators of this device and of the host when the block ends."""
        states = [(each, each.get_state()) for each in self.generators]
        try:
            yield
        finally:
            for generator, state in states:
                generator.set_state(state)

    @abstractmethod
    def has_compiler(self) -> bool: ...

    @abstractmethod
    def fill_for_timing(self, tensor: Tensor) -> Tensor:
        """Fill with made-up floats, on which kernels are as fast as on real ones."""

    @abstractmethod
    def add_rows(self, total: Tensor, rows: Tensor, terms: Tensor) -> Tensor:
        """`total[rows] += terms` in a fixed order, so that replicas stay equal to the bit."""

    def differ(self, first: Tensor, second: Tensor) -> Tensor:
        """Whether any value does, as a tensor, so that nothing waits for the queue."""
        return (first != second).any()

    def add_product(
        self, total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """`total + left @ right`, in place, and in one kernel where the dtypes allow."""
        shape = len(left), right.shape[1]
        if self.prefers_transposed(shape, left.dtype):
            product = transposed_product(left, right)
            return product.to(dtype) if total is None else total.add_(product)
        if total is None:
            return torch.mm(left, right, out=self.empty(shape, left.dtype)).to(dtype)
        if left.dtype == dtype:
            return total.addmm_(left, right)
        return total.add_(torch.mm(left, right))

    @abstractmethod
    def shares_attention_heads(self, query: Tensor, value: Tensor) -> bool:
        """Whether fused attention takes fewer heads of keys and values than of queries."""

    @abstractmethod
    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None
    ) -> tuple[Tensor, Tensor]:
        """Fused attention, and the logsumexp of each query's scores: (batch, heads, queries)."""

    @abstractmethod
    def attention_gradients(
        self, tensors: Sequence[Tensor], is_causal: bool, scale: float | None
    ) -> Sequence[Tensor]:
        """Of the query, key and value. `tensors` are the result's gradient, those, and both results."""

    def prefers_onednn(self) -> bool:
        """Whether oneDNN is faster than torch's default for large fp32 matrix products."""
        return False

    def prefers_transposed(self, shape: Sequence[int], dtype: torch.dtype) -> bool:
        """Whether `transposed_product` is the faster way to a result of this shape."""
        return False

    def prefers_bf16(self) -> bool:
        return False

    def allow_tf32(self) -> bool:
        """Let fp32 products use TF32, and say whether this device has it."""
        return False
