"""A training step as the planner sees it: tasks, what they read and write, and their costs."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

# How much of a segment's forward pass is run again in backward, from least to most.
LEVELS = ("none", "cheap", "full")


class Task(NamedTuple):
    """The F, B or W pass of one segment. Segments are the model cut along its forward order."""

    kind: str
    segment: int


@dataclass(frozen=True)
class Pack:
    """The parameters of one unit that the same tasks read and write. It moves as a whole."""

    name: str
    parameters: tuple[str, ...]
    trained: tuple[str, ...]  # Those that get a gradient.
    readers: tuple[Task, ...]
    writers: tuple[Task, ...]
    gathered_bytes: int  # The sharded parameters, whole, in the dtype they compute in.
    scattered_bytes: int  # Their gradients, whole, in the dtype they are reduced in.
    replicated_bytes: int  # The gradients of parameters that every rank holds whole.
    stored_bytes: int  # One rank's share of the parameters.
    trained_bytes: int  # One rank's share of those that get gradients.
    keep: bool | None = None  # Whether it stays gathered, where the user has said.
    cast_bytes: int = 0  # The copies of unsharded parameters that compute in another dtype.
    # The parts of `gathered_bytes` and `scattered_bytes` that are copied on their way through NCCL.
    packed_weight_bytes: int = 0
    packed_gradient_bytes: int = 0
    early_gradient_bytes: int = 0  # Of the gradients that B writes, which need not wait for W.

    @property
    def gradient_bytes(self) -> int:
        return self.scattered_bytes + self.replicated_bytes


@dataclass(frozen=True)
class Structure:
    """All that decides the order of collectives. It is the same for every input shape."""

    segments: tuple[str, ...]
    packs: tuple[Pack, ...]
    links: tuple[tuple[Task, Task], ...]  # Producer and consumer.
    lookups: tuple[tuple[Task, str], ...]  # Tasks that exchange rows of a table, and the table.
    training: bool

    def to_data(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Structure":
        def pack(fields: Mapping[str, Any]) -> Pack:
            tasks = {key: tuple(Task(*t) for t in fields[key]) for key in ("readers", "writers")}
            names = {key: tuple(fields[key]) for key in ("parameters", "trained")}
            return Pack(**{**fields, **tasks, **names})

        return cls(
            tuple(data["segments"]),
            tuple(map(pack, data["packs"])),
            tuple((Task(*producer), Task(*consumer)) for producer, consumer in data["links"]),
            tuple((Task(*task), table) for task, table in data["lookups"]),
            data["training"],
        )


class Input(NamedTuple):
    value: int
    producer: Task
    nbytes: int


@dataclass(frozen=True)
class Cost:
    """One task for one micro-batch."""

    seconds: float = 0.0
    peak_bytes: int = 0  # The most it has allocated at once, its results included.
    inputs: tuple[Input, ...] = ()
    wire_bytes: int = 0  # What a lookup exchanges.


@dataclass(frozen=True)
class Workload:
    structure: Structure
    costs: Mapping[str, Mapping[Task, Cost]]  # By level of recomputation.
    resident_bytes: int = 0  # Buffers and the batch.
    levels: Mapping[int, str] = field(default_factory=dict)  # Where the user has chosen one.

    def mixed(self, levels: Sequence[str]) -> dict[Task, Cost]:
        """Each task's cost when segment i is recomputed at `levels[i]`."""
        tasks = (Task(kind, segment) for segment in range(len(levels)) for kind in "FBW")
        return {task: self.costs[levels[task.segment]].get(task, Cost()) for task in tasks}


def costs_to_data(costs: Mapping[str, Mapping[Task, Cost]]) -> dict[str, Any]:
    return {
        level: [
            [task, c.seconds, c.peak_bytes, c.inputs, c.wire_bytes] for task, c in table.items()
        ]
        for level, table in costs.items()
    }


def costs_from_data(data: Mapping[str, Any]) -> dict[str, dict[Task, Cost]]:
    return {
        level: {
            Task(*task): Cost(seconds, peak, tuple(Input(v, Task(*p), n) for v, p, n in ins), wire)
            for task, seconds, peak, ins, wire in rows
        }
        for level, rows in data.items()
    }
