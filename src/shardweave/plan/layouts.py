"""The layouts that a job could have: all sizes of the six axes, with their micro-batches."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from shardweave.errors import UsageError, divisors, divisors_of, suggest
from shardweave.plan.layout import Layout
from shardweave.plan.workload import LEVELS

_MOST_STAGES = 32
_MOST_MICROBATCHES = 256
_LIMITS = {"devices": 2**17, "global_batch": 2**20, "seq_len": 2**20}
_ENOUGH_TOKENS = 8192  # For each device. A larger micro-batch runs no faster.
_LONG_STRETCH = 8192  # Tokens. A shorter stretch of a sequence is tried only to use all devices.
_MOST_TRIED = 4  # Sizes of an axis that needs a graph for each.


@dataclass(frozen=True)
class Job:
    """The size of a training job. It is always within what the planner can search."""

    devices: int
    global_batch: int
    seq_len: int
    budget: int  # Bytes of memory on each device.
    # What the user has settled: sizes of axes, and "microbatches".
    pins: Mapping[str, int] = field(default_factory=dict)
    recompute: str = "auto"

    def __post_init__(self) -> None:
        for key, limit in _LIMITS.items():
            if getattr(self, key) > limit:
                raise UsageError(
                    f"--{key.replace('_', '-')} is past the planner's limit of {limit}. Lower it."
                )
        for key, limit in (("pipeline", _MOST_STAGES), ("microbatches", _MOST_MICROBATCHES)):
            if self.pins.get(key, 1) > limit:
                raise UsageError(f"--{key} is past the planner's limit of {limit}. Lower it.")
        if self.recompute not in (known := ("auto", *LEVELS)):
            raise UsageError(
                f"There is no --recompute {self.recompute}. {suggest(self.recompute, known)}"
            )
        taken = math.prod(size for key, size in self.pins.items() if key != "microbatches")
        if self.devices % taken:
            raise UsageError(
                f"{self.pinned} cannot be laid out on {self.devices} devices. Use a multiple of "
                f"{taken} devices."
            )

    @property
    def pinned(self) -> str:
        return " ".join(f"--{key} {size}" for key, size in self.pins.items())

    @property
    def levels(self) -> Sequence[str]:
        """Compiled, "cheap" is as fast as "none"."""
        return LEVELS[1:] if self.recompute == "auto" else (self.recompute,)


class Shape(NamedTuple):
    """What of a model limits its layouts."""

    layers: int
    heads: int
    experts: int  # In each layer that has fused ones, or else 1.


class Candidate(NamedTuple):
    layout: Layout
    rows: int  # In each micro-batch.
    microbatches: int


def _some(sizes: Sequence[int]) -> list[int]:
    """The least, the greatest, and a few that lie evenly between."""
    last = len(sizes) - 1
    return sorted({sizes[round(last * at / (_MOST_TRIED - 1))] for at in range(_MOST_TRIED)})


def _splits(job: Job, shape: Shape, node_devices: int) -> Iterator[tuple[int, int, int]]:
    """Sizes of the tensor, context and expert axes."""
    if shape.experts % (asked := job.pins.get("expert", 1)):
        if shape.experts == 1:
            raise UsageError(
                "The model has no fused experts, or --lora-rank adapts them. Leave out --expert."
            )
        remedy = f"Use {divisors(math.gcd(shape.experts, job.devices), '--expert')}."
        raise UsageError(
            f"--expert {asked} does not fit a model with {shape.experts} experts. {remedy}"
        )
    # With so many ranks to a sequence, the batch is enough for all devices.
    filling = next(n for n in divisors_of(job.devices) if n * job.global_batch >= job.devices)
    longest = max(job.seq_len // _LONG_STRETCH, filling)
    open_sizes = {
        "tensor": _some(divisors_of(math.gcd(job.devices, node_devices, shape.heads))),
        "context": _some(
            [n for n in divisors_of(job.devices) if n <= min(longest, job.seq_len / 4)] or [1]
        ),
        "expert": _some(divisors_of(math.gcd(job.devices, shape.experts))),
    }
    sizes = ([job.pins[axis]] if axis in job.pins else own for axis, own in open_sizes.items())
    for tensor, context, expert in product(*sizes):
        if not job.devices % (tensor * context * expert):
            yield tensor, context, expert


def _layouts(job: Job, shape: Shape, node_devices: int) -> Iterator[Layout]:
    most_stages = job.pins.get("pipeline", min(_MOST_STAGES, max(1, shape.layers // 2)))
    if most_stages > max(1, shape.layers):
        raise UsageError(f"--pipeline {most_stages} exceeds the model's {shape.layers} layers.")
    for tensor, context, expert in _splits(job, shape, node_devices):
        left = job.devices // (tensor * context * expert)
        for pipeline in (n for n in divisors_of(left) if n <= most_stages):
            for replicate in divisors_of(left // pipeline):
                layout = Layout(
                    pipeline=pipeline,
                    replicate=replicate,
                    shard=expert * left // (pipeline * replicate),
                    context=context,
                    tensor=tensor,
                    expert=expert,
                )
                is_asked = all(job.pins.get(axis, n) == n for axis, n in layout.sizes().items())
                if is_asked and layout.data_ranks <= job.global_batch:
                    yield layout


def _microbatch_sizes(job: Job, layout: Layout, rows: int) -> list[int]:
    """Of those that divide a rank's `rows`, the smallest and the largest that is worth trying."""
    if asked := job.pins.get("microbatches"):
        return [math.ceil(rows / asked)] if asked <= rows else []
    sizes = [size for size in divisors_of(rows) if rows // size <= _MOST_MICROBATCHES]
    most = _ENOUGH_TOKENS * layout.size("tensor", "context") // job.seq_len
    # Slots hide behind a second micro-batch, and a pipeline needs two for each rank.
    fewest = 2 * layout.pipeline if layout.pipeline > 1 or layout.split_axes else 1
    worthwhile = [size for size in sizes if size <= most and rows // size >= fewest]
    return sorted({sizes[0], *worthwhile[-1:]})


def candidates(job: Job, shape: Shape, node_devices: int) -> list[Candidate]:
    found = []
    for layout in _layouts(job, shape, node_devices):
        rows = math.ceil(job.global_batch / layout.data_ranks)
        for size in _microbatch_sizes(job, layout, rows):
            found.append(Candidate(layout, size, job.pins.get("microbatches", rows // size)))
    if not found:
        asked = f" with {job.pinned}" if job.pins else ""
        fewer = "micro-batches" if job.pins.get("microbatches", 1) > 1 else "devices"
        raise UsageError(
            f"No layout of {job.devices} devices{asked} gives every micro-batch a sequence of the "
            f"{job.global_batch} in a batch. Raise --global-batch, or use fewer {fewer}."
        )
    return found
