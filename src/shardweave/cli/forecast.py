"""`shardweave plan`: the best layouts of a job on a described cluster, and the flags that run one."""

import functools
import gc
import json
import math
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

from shardweave.cli import architectures, language
from shardweave.cli.imagining import ImaginedModel
from shardweave.cli.utilisation import work_of
from shardweave.errors import UsageError
from shardweave.plan import search
from shardweave.plan.cluster import Cluster
from shardweave.plan.layout import SPLIT_AXES
from shardweave.plan.layouts import Job, candidates
from shardweave.plan.ranking import Forecast, ranked
from shardweave.report.units import counted, duration, size, table


def forecast(
    name: str,
    cluster: Cluster,
    job: Job,
    *,
    bf16: bool,
    lora_rank: int,
    as_json: bool,
    html: Path | None,
) -> str:
    """The layouts of a job, best first, as a table or as JSON."""
    if html and not html.resolve().parent.is_dir():
        raise UsageError(f"There is no folder {html.parent} for --html. Create it first.")
    if html and html.is_dir():
        raise UsageError(f"{html} is a folder. Give --html a file, such as {html / 'plan.html'}.")
    device = cluster.device(bf16, job.devices)
    model = ImaginedModel(language.configuration(name), job, device, bf16=bf16, lora_rank=lora_rank)
    possible = candidates(job, model.shape, cluster.node_devices)
    gc.disable()  # Graphs and plans are millions of objects that all stay.
    found = ranked(job, possible, functools.partial(cluster.machine, device=device), model.workload)
    gc.enable()
    search.require_fit(found[0].plan, job.budget)
    if html:
        found[0].plan.to_html(html)
    flops = work_of(model.whole).flops([job.seq_len]) * job.global_batch
    rows = [_row(each, job, flops / job.devices / cluster.peak_flops(bf16)) for each in found]
    flags = _train_flags(name, job, found[0], bf16, lora_rank)
    nodes = math.ceil(job.devices / cluster.node_devices)
    if nodes == 1:  # Otherwise a launcher starts them.
        flags += ["--ranks", str(job.devices)]
    parameters = sum(parameter.numel() for parameter in model.whole.parameters())
    remarks = _remarks(model, cluster, job, found)
    if as_json:
        facts = {"simulated": True, "cluster": cluster.name, "parameters": parameters, **vars(job)}
        results = {"layouts": rows, "train_flags": flags, "remarks": remarks}
        return json.dumps(facts | results, indent=2)
    title = f"{parameters:,} parameters on {job.devices} × {cluster.name}, "
    title += f"with a budget of {size(job.budget)} each. Simulated:"
    where = f"{counted(job.devices, 'rank')} ({counted(nodes, 'node')})"
    advice = f"For the best, run this on {where}:\n  shardweave train {shlex.join(flags)}"
    return "\n\n".join([title, _table(rows), *remarks, advice])


def _remarks(model: ImaginedModel, cluster: Cluster, job: Job, found: list[Forecast]) -> list[str]:
    """Why a real run would not go as forecast."""
    remarks = []
    longest = architectures.longest_sequence(model.whole.config)
    if longest and job.seq_len > longest:
        remarks.append(
            f"The model has {longest} positions, so train will refuse --seq-len {job.seq_len}. "
            "Lower it, or extend the model."
        )
    if job.budget > cluster.memory:
        remarks.append(f"The budget is more than a device's {size(cluster.memory)}. Lower it.")
    is_split = any(each.plan.machine.layout.size("tensor", "context") > 1 for each in found)
    if is_split and model.has_attention_dropout:
        remarks.append(
            "On GPUs, tensor and context ranks do not split attention that has dropout. The "
            "figures for those layouts hold once you set it to 0 in the model's configuration."
        )
    return remarks


def _train_flags(name: str, job: Job, best: Forecast, bf16: bool, lora_rank: int) -> list[str]:
    layout = best.plan.machine.layout
    values: dict[str, object] = {
        "model": name,
        "seq-len": job.seq_len,
        "global-batch": job.global_batch,
        **{axis: ranks for axis, ranks in layout.sizes().items() if axis != "shard"},
        "microbatches": best.microbatches,
    }
    if layout.pipeline > 1:
        values["schedule"] = best.plan.schedule.name
    if job.recompute != "auto":
        values["recompute"] = job.recompute
    if lora_rank:
        values["lora-rank"] = lora_rank
    values["memory-budget"] = job.budget
    flags = [word for flag, value in values.items() for word in (f"--{flag}", str(value))]
    return [*flags, "--bf16" if bf16 else "--no-bf16"]


def _row(found: Forecast, job: Job, seconds_at_peak: float) -> dict[str, Any]:
    plan, layout = found.plan, found.plan.machine.layout
    return {
        **asdict(layout),
        "schedule": plan.schedule.name if layout.pipeline > 1 else None,
        "microbatches": found.microbatches,
        "step_seconds": found.step_seconds,
        "tokens_per_second": job.global_batch * job.seq_len / found.step_seconds,
        "utilisation": seconds_at_peak / found.step_seconds,
        "peak_bytes": plan.prediction.peak_bytes,
        "fits": search.fits(plan, job.budget),
        "bubble_seconds": found.bubble_seconds,
        "exposed_seconds": found.exposed_seconds,
        "recomputed_segments": plan.choices.levels.count("full"),
    }


def _table(rows: list[dict[str, Any]]) -> str:
    splits = [axis for axis in SPLIT_AXES if any(row[axis] > 1 for row in rows)]
    layout = ("pipeline", "replicate", "shard", *splits, "schedule", "microbatches")
    cells = [
        (
            *(row[key] or "-" for key in layout),
            duration(row["step_seconds"]),
            f"{row['tokens_per_second']:,.0f}",
            f"{row['utilisation']:.0%}",
            size(row["peak_bytes"]) + ("" if row["fits"] else " (over)"),
            *(
                f"{row[key] / row['step_seconds']:.1%}"
                for key in ("bubble_seconds", "exposed_seconds")
            ),
            row["recomputed_segments"],
        )
        for row in rows
    ]
    figures = ("step", "tokens/s", "utilisation", "memory", "bubble", "exposed", "recomputed")
    return table((*layout, *figures), cells)
