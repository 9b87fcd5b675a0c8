"""A cluster described in TOML, and the layouts of a job on it, best first."""

import gc
import math
import multiprocessing
import os
import tomllib
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from shardweave.errors import UsageError, suggest
from shardweave.plan import search
from shardweave.plan.layout import Layout
from shardweave.plan.machine import Device, Link, Machine
from shardweave.plan.plan import Plan
from shardweave.plan.workload import LEVELS, Workload

_PRESETS = Path(__file__).with_name("clusters")
_MOST_STAGES = 32
_MOST_MICROBATCHES = 256
_LIMITS = {"devices": 2**17, "global_batch": 2**20, "seq_len": 2**20}
_STATE_BYTES = 16  # For each parameter: itself, its gradient and Adam's two moments, in fp32.
_ENOUGH_TOKENS = 8192  # A larger micro-batch runs no faster.
_FINALISTS = 3
_MOST_WORKERS = 4


@dataclass(frozen=True)
class Cluster:
    name: str
    memory: float
    memory_bandwidth: float
    bf16_flops: float
    fp32_flops: float
    node_devices: int
    node_bandwidth: float
    node_latency: float
    network_bandwidth: float
    network_latency: float
    compute_efficiency: float
    bandwidth_efficiency: float

    @classmethod
    def read(cls, source: str) -> "Cluster":
        presets = {path.stem: path for path in _PRESETS.glob("*.toml")}
        path = presets.get(source.lower(), Path(source))
        if not path.is_file():
            raise UsageError(
                f"There is no cluster preset or file {source!r}. {suggest(source, presets)}"
            )
        try:
            values = {"name": path.stem, **tomllib.loads(path.read_text(encoding="utf-8-sig"))}
        except ValueError as error:
            raise UsageError(f"{path} is not TOML in UTF-8: {error}.") from error
        known = [field.name for field in fields(cls)]
        for key in values.keys() - set(known):
            raise UsageError(f"{path}: there is no setting {key!r}. {suggest(key, known)}")
        for key in known[1:]:
            value: Any = values.get(key)
            kinds, most = (
                (int,) if key == "node_devices" else (int, float),
                1 if "efficiency" in key else 1e30,
            )
            if type(value) not in kinds or not 0 < value <= most:
                wanted = "a number above 0" + " and up to 1" * (most == 1)
                raise UsageError(
                    f"{path}: {key} is {'missing' if value is None else repr(value)}. Set it to {wanted}."
                )
        return cls(**values)

    def device(self, bf16: bool) -> Device:
        flops = self.bf16_flops if bf16 else self.fp32_flops
        return Device(
            flops * self.compute_efficiency, self.memory_bandwidth * self.bandwidth_efficiency
        )

    def _link(self, ranks: int, stride: int, hops: int) -> Link:
        """For a ring of `ranks` that lie `stride` devices apart."""
        if ranks * stride <= self.node_devices:
            return Link(hops * self.node_latency, self.node_bandwidth * self.bandwidth_efficiency)
        # Members on one node pool their network cards, and most hops stay inside it.
        neighbours = max(1, self.node_devices // stride) if hops > 1 else 1
        bandwidth = min(self.node_bandwidth, neighbours * self.network_bandwidth)
        latency = hops * (
            self.node_latency + (self.network_latency - self.node_latency) / neighbours
        )
        return Link(latency, bandwidth * self.bandwidth_efficiency)

    def machine(self, layout: Layout, device: Device) -> Machine:
        links = {
            "pipeline": self._link(layout.pipeline, layout.data_ranks, 1),
            "replicate": self._link(layout.replicate, layout.shard, 2 * (layout.replicate - 1)),
            "shard": self._link(layout.shard, 1, layout.shard - 1),
        }
        return Machine(layout, device, links)


@dataclass(frozen=True)
class Job:
    devices: int
    global_batch: int
    seq_len: int
    budget: int

    def __post_init__(self) -> None:
        for key, limit in _LIMITS.items():
            if getattr(self, key) > limit:
                raise UsageError(
                    f"--{key.replace('_', '-')} is past the planner's limit of {limit}. Lower it."
                )
        if self.global_batch > self.devices * _MOST_MICROBATCHES * self.most_rows:
            raise UsageError(
                f"--global-batch needs more than the planner's limit of {_MOST_MICROBATCHES} "
                "micro-batches per rank. Lower it, or add devices."
            )

    @property
    def most_rows(self) -> int:
        return max(1, _ENOUGH_TOKENS // self.seq_len)


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if not number % each]


def _candidates(job: Job, layers: int, parameters: int) -> Iterator[tuple[Layout, int, int]]:
    """Layouts, each with its rows per micro-batch and its number of micro-batches."""
    for pipeline in _divisors(job.devices):
        data = job.devices // pipeline
        if pipeline > min(_MOST_STAGES, max(1, layers // 2)) or data > job.global_batch:
            continue
        rows = math.ceil(job.global_batch / data)
        sizes = [
            n for n in _divisors(rows) if n <= job.most_rows and rows // n <= _MOST_MICROBATCHES
        ]
        # The fewest shards that leave room for activations, some more, and all there can be.
        roomy = [
            n
            for n in _divisors(data)
            if _STATE_BYTES * parameters / (pipeline * n) < job.budget / 2
        ]
        for shard in sorted({*roomy[: 5 if pipeline == 1 else 1 : 2], data}):
            for size in sorted({*sizes[:1], *sizes[-1:]}):
                yield (
                    Layout(pipeline=pipeline, replicate=data // shard, shard=shard),
                    size,
                    rows // size,
                )


def rank_layouts(
    cluster: Cluster,
    job: Job,
    device: Device,
    layers: int,
    parameters: int,
    workload: Callable[[int, int], Workload],
) -> list[Plan]:
    """A quick search of every layout, then a full one of the best few. `workload(rows, shards)`."""

    def rank(plan: Plan) -> tuple[float, float]:
        over = 0 if search.fits(plan, job.budget) else plan.prediction.peak_bytes
        return over, plan.prediction.step_seconds

    def request(microbatches: int) -> search.Request:
        return search.Request(microbatches, levels=LEVELS[1:], budget=job.budget)

    def quick(layout: Layout, rows: int, count: int) -> tuple[Workload, Machine, search.Request]:
        schedule = "zbv" if layout.pipeline > 1 else "auto"
        hasty = replace(request(count), schedule=schedule, effort=0)
        return workload(rows, layout.shard), cluster.machine(layout, device), hasty

    # The longest searches start first.
    candidates = sorted(_candidates(job, layers, parameters), key=lambda each: -each[2])
    if not candidates:
        raise UsageError(
            f"No layout of {job.devices} devices gives each between 1 and {_MOST_MICROBATCHES} "
            f"micro-batches of a batch of {job.global_batch}. Change --global-batch or --devices."
        )
    # The search needs no torch, so its workers start at once. It makes many tuples and few cycles.
    workers = min(os.cpu_count() or 1, _MOST_WORKERS)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), gc.disable) as pool:
        started = [pool.submit(search.closest, *quick(*each)) for each in candidates]
        plans = sorted((each.result() for each in started), key=rank)
        started = [
            pool.submit(search.closest, p.workload, p.machine, request(p.program.microbatches))
            for p in plans[:_FINALISTS]
        ]
        for index, thorough in enumerate(started):
            plans[index] = min(plans[index], thorough.result(), key=rank)
    return sorted(plans, key=rank)
