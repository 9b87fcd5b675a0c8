"""Measures the device and the links, briefly and once, and gives every rank the same figures."""

import math
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict
from itertools import pairwise
from typing import Any

import torch

from shardweave import cache, devices
from shardweave.comm.channel import Channel
from shardweave.comm.endpoint import Matching, Pending, matching
from shardweave.comm.fabric import Fabric
from shardweave.plan.machine import Device, Link, Machine

_FIRST_BYTES = 2**23
_FAST_SECONDS = 5e-3  # A link that carries those sooner shows its bandwidth only on more.
_HEAD_START_PRODUCTS = 16
_MOST_OVERLAPPED_PRODUCTS = 64


def identity(hardware: devices.Device) -> list[Any]:
    """What a measurement of compute depends on."""
    precision = torch.get_float32_matmul_precision()
    return [hardware.model(), torch.__version__, torch.get_num_threads(), precision]


class Stopwatch:
    """Times work by the device's own events, so that the host's delays are not counted."""

    def __init__(self, hardware: devices.Device) -> None:
        self._hardware = hardware
        side = hardware.probe_side
        matrix = torch.empty(side, side, dtype=hardware.probe_dtype, device=hardware.place)
        with hardware.keeping_random_state():
            self._matrix = hardware.fill_for_timing(matrix)

    def multiply(self, times: int = 1) -> None:
        for _ in range(times):
            torch.mm(self._matrix, self._matrix)

    def typical(self, function: Callable[[], object], repeats: int = 5) -> float:
        if self._hardware.is_asynchronous:  # Keep the device busy while the host queues the rest.
            self.multiply(_HEAD_START_PRODUCTS)
        events = []
        for _ in range(1 + repeats):  # The first run warms up, and lines the ranks up.
            function()
            events.append(self._hardware.record_event(timed=True))
        events[-1].synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in pairwise(events)) / 1e3


def measure_device(hardware: devices.Device) -> Device:
    stopwatch = Stopwatch(hardware)
    source = torch.ones(hardware.probe_bytes, dtype=torch.uint8, device=hardware.place)
    target = torch.empty_like(source)
    return Device(
        2 * hardware.probe_side**3 / stopwatch.typical(stopwatch.multiply),
        2 * source.nbytes / stopwatch.typical(lambda: target.copy_(source)),
    )


def measure_link(channel: Channel, ranks_on_host: int) -> Link:
    if channel.size == 1:
        return Link()
    stopwatch = Stopwatch(channel.hardware)

    def gatherer(part: int) -> Callable[[], Pending[None]]:
        rows = torch.zeros(channel.size, part, dtype=torch.uint8, device=channel.device)
        return lambda: channel.all_gather([rows], "calibration")

    def seconds_of(start: Callable[[], Pending[None]], repeats: int = 5) -> float:
        return stopwatch.typical(lambda: start().wait(), repeats)

    with matching([channel], Matching.PROVEN):
        latency = seconds_of(gatherer(16), repeats=9)
        part = _FIRST_BYTES // channel.size
        wall, processor = time.perf_counter(), time.process_time()
        seconds = seconds_of(gatherer(part))
        if channel.native:
            if channel.fold(seconds, max) < _FAST_SECONDS:
                part = channel.hardware.probe_bytes // 2 // channel.size
                seconds = seconds_of(gatherer(part))
            share = _share_of_compute(stopwatch, gatherer(part), seconds)
        elif (os.cpu_count() or 1) > ranks_on_host * torch.get_num_threads():
            share = 0.0  # A spare core does the copying.
        else:
            busy = (time.process_time() - processor) / (time.perf_counter() - wall)
            share = min(busy, 1.0) / torch.get_num_threads()
    return Link(latency, part * (channel.size - 1) / max(seconds - latency, seconds / 2), share)


def _share_of_compute(
    stopwatch: Stopwatch, start: Callable[[], Pending[None]], seconds: float
) -> float:
    """How much of a collective's time is lost to products beside it, whose processors it takes."""
    product = stopwatch.typical(stopwatch.multiply)
    count = min(math.ceil(seconds / product), _MOST_OVERLAPPED_PRODUCTS)

    def overlapped() -> None:
        started = start()
        stopwatch.multiply(count)
        started.wait()

    compute = count * product
    lost = stopwatch.typical(overlapped, repeats=3) - max(compute, seconds)
    return min(max(lost / min(compute, seconds), 0.0), 1.0)


def links_of(fabric: Fabric) -> dict[str, Channel]:
    """A channel along each axis of the mesh."""
    pipeline = fabric.across("data", range(fabric.layout.pipeline))
    return {"pipeline": pipeline, "replicate": fabric.replicas, "shard": fabric.shards}


def calibrate(fabric: Fabric) -> Machine:
    interfaces = [os.environ.get(f"{name}_SOCKET_IFNAME") for name in ("GLOO", "NCCL")]
    occasion, channels = "measuring the machine", links_of(fabric)
    is_native, is_dry = fabric.everyone.native, fabric.everyone.is_dry
    settings = fabric.control.share(occasion, [identity(fabric.hardware), interfaces])
    key = ["machine", fabric.layout, fabric.hosts, is_native, is_dry, settings]
    figures = fabric.control.share(occasion, cache.read(key))[0]
    if figures is None:
        links = [measure_link(channel, fabric.ranks_on_host) for channel in channels.values()]
        measured = [asdict(measure_device(fabric.hardware)), *map(asdict, links)]
        figures = fabric.control.share(occasion, measured)[0]
        cache.write(key, figures)
    between_stages, replicate, shard = (Link(**link) for link in figures[1:])
    device = Device(**figures[0])
    return Machine(fabric.layout, device, between_stages, replicate, shard, staged=not is_native)
