"""`shardweave plan`: the planner that runs, on a captured model and a described cluster."""

import functools
import gc
import json
import math
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shardweave import devices
from shardweave.capture.batches import Microbatch
from shardweave.capture.example import CaptureTarget
from shardweave.cli import language
from shardweave.eager import modules
from shardweave.errors import UsageError
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.passes.context import Context
from shardweave.plan import search
from shardweave.plan.cluster import Cluster, Job, rank_layouts
from shardweave.plan.layout import AXES, Layout
from shardweave.plan.machine import Device
from shardweave.plan.plan import Plan
from shardweave.plan.workload import LEVELS, Costs, Workload
from shardweave.report.units import duration, size, table
from shardweave.runtime.graphs import Graphs, PreparedGraph
from shardweave.runtime.options import Options
from shardweave.runtime.structure import structure_of
from shardweave.state.placement import Placements
from shardweave.state.sharding import Sharding
from shardweave.wrap.precision import Precision

_MOST_LAYERS = 256
_MOST_SHOWN = 12


class _ImaginedMesh(ParallelMesh):
    """One rank with no communicators, which is all that capture asks of a mesh."""

    def __init__(self) -> None:
        self.layout, self.coordinate = Layout(), dict.fromkeys(AXES, 0)
        self.hardware, self.device = devices.HOST, devices.HOST.place
        self.storage_mesh, self.storage_axes = None, []

    @property
    def is_native(self) -> bool:
        return True


def forecast(
    name: str, cluster: Cluster, job: Job, *, bf16: bool, as_json: bool, html: Path | None
) -> str:
    """The layouts of a job, best first, as a table or as JSON."""
    config = language.configuration(name)
    if (layers := config.get_text_config().num_hidden_layers) > _MOST_LAYERS:
        raise UsageError(
            f"The model has {layers} layers, and the planner takes up to {_MOST_LAYERS}."
        )
    if html and not html.resolve().parent.is_dir():
        raise UsageError(f"There is no folder {html.parent} for --html. Create it first.")
    config.get_text_config().use_cache = True  # Or it builds a mask, which a real run would drop.
    model = language.on_meta(config).train()
    device = cluster.device(bf16)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    workloads = _workloads(model, job, device, bf16)
    gc.disable()  # Graphs and plans are millions of objects that all stay.
    plans = rank_layouts(cluster, job, device, layers, parameters, workloads)
    gc.enable()
    search.require_fit(plans[0], job.budget)
    if html:
        plans[0].to_html(html)
    rows = [_row(plan, job) for plan in plans]
    flags = _train_flags(name, job, plans[0], bf16)
    if as_json:
        facts = {"simulated": True, "cluster": cluster.name, "parameters": parameters, **vars(job)}
        return json.dumps({**facts, "layouts": rows, "train_flags": flags}, indent=2)
    title = f"{parameters:,} parameters on {job.devices} × {cluster.name}"
    title += f", {size(job.budget)} each. Simulated:"
    nodes = math.ceil(job.devices / cluster.node_devices)
    where = f"{job.devices} ranks ({nodes} {'nodes' if nodes > 1 else 'node'})"
    advice = f"For the best, run this on {where}:\n  shardweave train {shlex.join(flags)}"
    return f"{title}\n\n{_table(rows[:_MOST_SHOWN])}\n\n{advice}"


def _workloads(
    model: torch.nn.Module, job: Job, device: Device, bf16: bool
) -> Callable[[int, int], Workload]:
    """A function of the rows in a micro-batch and the number of shards. It captures only for rows."""
    precision = Precision(torch.bfloat16) if bf16 else None
    sharding = Sharding(model, _ImaginedMesh(), "auto", precision, None)
    modules.install(sharding)
    boundaries = Options.check(sharding, compile=False).boundaries(sharding)
    target = CaptureTarget(sharding, language.loss, boundaries)

    @functools.cache
    def captured(rows: int) -> tuple[PreparedGraph, Costs]:
        example = Microbatch(torch.zeros(rows, job.seq_len, dtype=torch.long), 1.0)
        context = Context(sharding.mesh, rows * job.seq_len, job.budget, is_forecast=True)
        graphs = Graphs(sharding, context, is_imagined=True)
        (call,) = graphs.resolve(target, [example], training=True)
        return call.prepared, call.prepared.estimates(LEVELS[1:], device, fused=True)

    @functools.cache
    def workload(rows: int, shards: int) -> Workload:
        prepared, costs = captured(rows)
        for parameter in sharding.parameters:
            parameter.placements = Placements.sharded(parameter.shape, shards)
        return Workload(structure_of(prepared.path, sharding), costs)

    return workload


def _train_flags(name: str, job: Job, best: Plan, bf16: bool) -> list[str]:
    layout = best.machine.layout
    values = {
        "model": name,
        "seq-len": job.seq_len,
        "global-batch": job.global_batch,
        "pipeline": layout.pipeline,
        "replicate": layout.replicate,
        "microbatches": best.program.microbatches,
    }
    if layout.pipeline > 1:
        values["schedule"] = best.schedule.name
    values["memory-budget"] = job.budget
    flags = [word for flag, value in values.items() for word in (f"--{flag}", str(value))]
    return [*flags, "--bf16"] if bf16 else flags


def _row(plan: Plan, job: Job) -> dict[str, Any]:
    prediction, layout = plan.prediction, plan.machine.layout
    return {
        **layout.sizes(),
        "schedule": plan.schedule.name if layout.pipeline > 1 else None,
        "microbatches": plan.program.microbatches,
        "step_seconds": prediction.step_seconds,
        "tokens_per_second": job.global_batch * job.seq_len / prediction.step_seconds,
        "peak_bytes": prediction.peak_bytes,
        "fits": search.fits(plan, job.budget),
        "bubble_seconds": prediction.bubble_seconds,
        "exposed_seconds": prediction.exposed_seconds,
        "recomputed_segments": plan.choices.levels.count("full"),
    }


def _table(rows: list[dict[str, Any]]) -> str:
    layout = ("pipeline", "replicate", "shard", "schedule", "microbatches")
    cells = [
        (
            *(row[key] or "-" for key in layout),
            duration(row["step_seconds"]),
            f"{row['tokens_per_second']:,.0f}",
            size(row["peak_bytes"]) + ("" if row["fits"] else " (over)"),
            *(
                f"{row[key] / row['step_seconds']:.1%}"
                for key in ("bubble_seconds", "exposed_seconds")
            ),
            row["recomputed_segments"],
        )
        for row in rows
    ]
    return table((*layout, "step", "tokens/s", "memory", "bubble", "exposed", "recomputed"), cells)
