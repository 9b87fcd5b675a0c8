"""Made-up workloads for the planner, which needs no model."""

from shardweave.plan.layout import AXES
from shardweave.plan.machine import Device, Link, Machine
from shardweave.plan.workload import Cost, Input, Pack, Structure, Task, Workload

MIB = 2**20


def chain(seconds, skips=(), tied=False):
    """One pack and one activation per segment. `skips` are further (from, to) connections."""
    count = len(seconds)
    inputs = {Task(kind, s): [] for s in range(count) for kind in "FBW"}
    for source, target in {*((s, s + 1) for s in range(count - 1)), *skips}:
        inputs[Task("F", target)].append(Task("F", source))
        inputs[Task("B", source)].append(Task("B", target))
    for s in range(count):
        inputs[Task("B", s)].append(Task("F", s))
        inputs[Task("W", s)].append(Task("B", s))

    def pack(name, segments):
        readers = tuple(Task(kind, s) for kind in "FB" for s in segments)
        writers = tuple(Task("W", s) for s in segments)
        return Pack(name, (name,), (name,), readers, writers, MIB, MIB, 0, MIB // 2, MIB // 2)

    packs = [pack(f"layers.{s}", [s]) for s in range(count)] + [
        pack("tie", sorted({0, count - 1}))
    ] * tied
    links = tuple((producer, task) for task, producers in inputs.items() for producer in producers)
    costs = {
        task: Cost(
            seconds[task.segment]["FBW".index(task.kind)],
            0,
            tuple(Input(0, p, MIB) for p in producers),
        )
        for task, producers in inputs.items()
    }
    structure = Structure(tuple(f"layers.{s}" for s in range(count)), tuple(packs), links, (), True)
    return Workload(structure, {"none": costs})


def machine(layout):
    link = Link(1e-4, 1e9)
    return Machine(layout, Device(1e12, 1e15), dict.fromkeys(AXES, link))
