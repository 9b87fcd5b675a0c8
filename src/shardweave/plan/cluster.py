"""A cluster described in TOML, and the machine that one layout makes of it."""

from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from statistics import NormalDist
from typing import Any, NamedTuple

from shardweave.errors import UsageError, suggest
from shardweave.plan.layout import AXES, Layout
from shardweave.plan.machine import Device, Link, Machine
from shardweave.toml_files import read_settings

_PRESETS = Path(__file__).with_name("clusters")
_TILE_VALUES = 128 * 128  # Of a product's result, what one processor computes at a time.
_COLLECTIVE_PROCESSORS = 16  # Those that NCCL's kernel takes from the compute beside it.
_SPEED_SPREAD = 0.02  # The standard deviation among devices that run at their power limit.


class _Quantity(NamedTuple):
    """The limits are wide. They are there to catch a figure in GB, TFLOP/s or microseconds."""

    wanted: str
    least: float
    most: float = 1e30
    types: tuple[type, ...] = (int, float)

    def allows(self, value: Any) -> bool:
        return type(value) in self.types and self.least <= value <= self.most


_BANDWIDTH = _Quantity("bytes a second, such as 50e9", 1e6)
_FLOPS = _Quantity("operations a second, such as 990e12", 1e7)
_LATENCY = _Quantity("seconds, such as 5e-6", 1e-30, 0.5)
_SHARE = _Quantity("a number above 0 and up to 1", 1e-30, 1)
_COUNT = _Quantity("a whole number above 0, such as 8", 1, types=(int,))
_QUANTITIES = {
    "memory": _Quantity("bytes, such as 80e9", 1e6),
    "memory_bandwidth": _BANDWIDTH,
    "bf16_flops": _FLOPS,
    "fp32_flops": _FLOPS,
    "node_devices": _COUNT,
    "node_bandwidth": _BANDWIDTH,
    "node_latency": _LATENCY,
    "network_bandwidth": _BANDWIDTH,
    "network_latency": _LATENCY,
    "compute_efficiency": _SHARE,
    "bandwidth_efficiency": _SHARE,
    "attention_share": _SHARE,
    "processors": _COUNT,
}


@dataclass(frozen=True)
class Cluster:
    """Identical nodes of identical devices. Each field is a key of the TOML file.

    Memory, FLOP/s and bandwidths are one device's peak figures, in bytes and seconds. The
    efficiencies are the shares of those peaks that large products and transfers reach.
    """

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
    attention_share: float = 0.5  # Of the speed of large products.
    processors: int = 132

    @classmethod
    def read(cls, source: str) -> "Cluster":
        """`source` is the name of a preset, or else the path of a file."""
        presets = {path.stem: path for path in _PRESETS.glob("*.toml")}
        path = presets.get(source.lower(), Path(source))
        if not path.is_file():
            raise UsageError(
                f"There is no cluster preset or file {source!r}. {suggest(source, presets)}"
            )
        defaults = {each.name: each.default for each in fields(cls) if each.default is not MISSING}
        values = {"name": path.stem, **defaults, **read_settings(path, ["name", *_QUANTITIES])}
        faults = [
            f"{key} is {repr(values[key]) if key in values else 'missing'}. Give {quantity.wanted}."
            for key, quantity in _QUANTITIES.items()
            if not quantity.allows(values.get(key))
        ]
        if faults:
            raise UsageError("\n".join(f"{path}: {fault}" for fault in faults))
        return cls(**values)

    def peak_flops(self, bf16: bool) -> float:
        return self.bf16_flops if bf16 else self.fp32_flops

    def device(self, bf16: bool, devices: int) -> Device:
        """The slowest of so many, since every collective waits for it."""
        deviations = NormalDist().inv_cdf(devices / (devices + 1))
        return Device(
            self.peak_flops(bf16) * self.compute_efficiency / (1 + _SPEED_SPREAD * deviations),
            self.memory_bandwidth * self.bandwidth_efficiency,
            attention_share=self.attention_share,
            wave_values=self.processors * _TILE_VALUES,
        )

    def machine(self, layout: Layout, device: Device) -> Machine:
        def stride(axis: str) -> int:
            return layout.size(*AXES[AXES.index(axis) + 1 :])

        links = {
            "pipeline": self._direct(layout.pipeline, stride("pipeline"), remote_share=1),
            "replicate": self._ring(layout.replicate, stride("replicate"), laps=2),
            "storage": self._ring(layout.storage, stride("context")),
            "context": self._all_to_all(layout.context, stride("context")),
            "expert": self._all_to_all(layout.expert, stride("shard")),
            "tensor": self._ring(layout.tensor, 1),
        }
        return Machine(layout, device, links)

    def _neighbours(self, stride: int) -> int:
        """How many ranks that lie `stride` devices apart fit a node."""
        return max(1, self.node_devices // stride)

    def _link(self, latency: float, bandwidth: float, medium: str) -> Link:
        share = min(1.0, _COLLECTIVE_PROCESSORS / self.processors)
        return Link(latency, bandwidth * self.bandwidth_efficiency, share, medium)

    def _ring(self, ranks: int, stride: int, laps: int = 1) -> Link:
        hops, neighbours = laps * (ranks - 1), self._neighbours(stride)
        if ranks <= neighbours:
            return self._link(hops * self.node_latency, self.node_bandwidth, "node")
        # Members on one node pool their network cards, and most hops stay inside it.
        bandwidth = min(self.node_bandwidth, neighbours * self.network_bandwidth)
        hop = self.node_latency + (self.network_latency - self.node_latency) / neighbours
        return self._link(hops * hop, bandwidth, "network")

    def _all_to_all(self, ranks: int, stride: int) -> Link:
        """Each rank has other bytes for every peer, so no two can pool their cards."""
        remote = max(0, ranks - self._neighbours(stride))
        return self._direct(ranks, stride, remote / max(1, ranks - 1))

    def _direct(self, ranks: int, stride: int, remote_share: float) -> Link:
        if ranks <= self._neighbours(stride):
            return self._link(self.node_latency, self.node_bandwidth, "node")
        bandwidth = min(self.node_bandwidth, self.network_bandwidth / remote_share)
        return self._link(self.network_latency, bandwidth, "network")
