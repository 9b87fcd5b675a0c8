"""The torch.compile backend beside plain Inductor on one sharded model, and its passes at scale."""

import time

import harness
import torch
import workloads
from torch._subclasses import FakeTensorMode

import shardweave as sw
from shardweave.compile_backend import operators
from shardweave.compile_backend.options import Options
from shardweave.compile_backend.pipeline import run_passes

INDUCTORS_BUCKETING = {"bucket_all_gathers_fx": "all", "bucket_reduce_scatters_fx": "all"}
CANDIDATES = {
    # Plain Inductor saves the gathered weights, so it is compared with the backend that keeps them.
    "shardweave": {"backend": "shardweave", "options": {"reshard_after_forward": False}},
    "shardweave, freed": {"backend": "shardweave"},
    "inductor": {},
    "inductor, bucketing": {"options": INDUCTORS_BUCKETING},
}


def time_steps():
    """Each candidate's timings, and how many times fewer collectives the buckets make."""
    mesh, steps = sw.init(device="cpu"), {}
    for name, options in CANDIDATES.items():
        model = sw.shard(workloads.build("small"), mesh)
        batch = workloads.batches(model, workloads.TOKENS["small"], sw.data_rank(mesh)[0])
        compiled = torch.compile(model, fullgraph=True, **options)
        steps[name] = workloads.optimized(
            model.parameters(), workloads.backward_through(compiled), batch
        )
    results = harness.interleave(steps, 7, warmup=1)
    communicator = operators.communicator_of(
        mesh.get_group("shard").group_name, torch.device("cpu")
    )
    before = communicator.started
    steps["shardweave, freed"](0)
    unbucketed = 3 * len(list(model.parameters()))  # Two gathers and a reduction for each.
    return results, unbucketed / (communicator.started - before)


def time_passes(sizes):
    """The seconds that the passes take on graphs of `sizes` nodes.

    A graph has blocks of eight nodes: a gathered weight, two products and a reduced gradient.
    """
    group = sw.init(device="cpu").get_group("shard").group_name
    functional, aten, seconds = torch.ops._c10d_functional, torch.ops.aten, []
    with FakeTensorMode():
        part, unsharded = torch.empty(256, 512), torch.empty(512, 512)
    for size in sizes:
        graph = torch.fx.Graph()

        def add(value, target, *args, graph=graph):
            node = graph.call_function(target, args) if args else graph.placeholder(target)
            node.meta["val"] = value
            return node

        x, gradients = add(unsharded, "x"), []
        for weight in [add(part, f"w{index}") for index in range(size // 8)]:
            started = add(unsharded, functional.all_gather_into_tensor.default, weight, 2, group)
            gathered = add(unsharded, functional.wait_tensor.default, started)
            x = add(unsharded, aten.mm.default, x, add(unsharded, aten.t.default, gathered))
            gradient = add(unsharded, aten.mm.default, x, x)
            reduced = add(part, functional.reduce_scatter_tensor.default, gradient, "sum", 2, group)
            gradients.append(add(part, functional.wait_tensor.default, reduced))
        graph.output((x, *gradients))
        began = time.perf_counter()
        for stage in ("joint", "backward"):
            run_passes(stage, graph, Options())
        seconds.append(time.perf_counter() - began)
    return seconds


if __name__ == "__main__":
    report = harness.Report(__doc__, ["passes", "speed"])
    if "passes" in report.options.part:
        sizes = [2000, 8000, 32000]
        seconds = harness.launch(time_passes, sizes=sizes)[0]
        print(*(f"{size} nodes: {each:.2f} s" for size, each in zip(sizes, seconds)), sep=", ")
        report.at_most("seconds of passes on 32,000 nodes", seconds[-1], 5)
        report.at_most("time per node, 32,000 over 8,000", seconds[2] / seconds[1] / 4, 1.5)
    if "speed" in report.options.part and "1gbit" in report.links():
        results, fewer = harness.launch(time_steps, "1gbit")[0]
        report.show("small, 1gbit", results)
        harness.require_equal_losses(results)
        for name in ("inductor", "inductor, bucketing"):
            report.at_least(
                f"throughput over {name}",
                results[name]["seconds"] / results["shardweave"]["seconds"],
                1.5,
            )
        report.at_least("times fewer collectives than one per parameter", fewer, 5)
    report.finish()
