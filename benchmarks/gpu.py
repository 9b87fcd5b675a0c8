"""shardweave beside compiled FSDP2 on a Llama 3 8B shape, in the same memory.

A single GPU plays rank 0 of 8 under torch's fake process group: its compute and memory are real,
and nothing travels. Several GPUs are used for real.
"""

import argparse
import functools
import gc
import itertools
import os
import statistics
import sys
import time
from pathlib import Path

import harness
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from transformers import LlamaConfig, LlamaForCausalLM

import shardweave as sw
from shardweave import devices
from shardweave.report.units import size, table

PLAYED_RANKS = 8
WARMUP, STEPS = 3, 7
SHAPES = Path(__file__).parent / "shapes"
TOY = {"hidden_size": 64, "intermediate_size": 224, "vocab_size": 512}
CHECKPOINTING = ("selective", "none")


def build(job):
    config = LlamaConfig.from_json_file(SHAPES / "llama3-8b.json")
    config = LlamaConfig(
        **config.to_diff_dict()
        | (
            {**TOY, "head_dim": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
            if job["toy"]
            else {}
        )
        | {"num_hidden_layers": job["layers"], "use_cache": False}
    )
    with torch.device("meta"):
        return LlamaForCausalLM(config).train()


def cross_entropy(logits, labels):
    return functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def loss_of(model, batch, criterion=cross_entropy):
    return criterion(model(input_ids=batch["ids"]).logits, batch["labels"])


def selective_contexts():
    """torchtitan's choice: keep attention's results and every second product, and redo the rest."""
    products = {False: itertools.count(), True: itertools.count()}

    def policy(context, op, *args, **kwargs):
        is_kept = "scaled_dot_product" in op.__name__ or (
            op is torch.ops.aten.mm.default and next(products[context.is_recompute]) % 2 == 0
        )
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def fsdp2(job, mesh, checkpointing):
    model, compiled = build(job), (lambda each: each) if job["toy"] else torch.compile
    options = {
        "mesh": mesh["shard"],
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32),
    }
    blocks = model.model.layers
    for index, block in enumerate(blocks):
        if checkpointing == "selective":
            block = checkpoint_wrapper(
                block, context_fn=selective_contexts, preserve_rng_state=False
            )
        blocks[index] = compiled(block)
        fully_shard(blocks[index], reshard_after_forward=index < len(blocks) - 1, **options)
    model.model.norm = compiled(model.model.norm)
    fully_shard(model.model.embed_tokens, **options)
    fully_shard([model.model.norm, model.lm_head], reshard_after_forward=False, **options)
    fully_shard(model, **options)
    model.to_empty(device=mesh.device_type)
    rotary = model.model.rotary_emb
    model.model.rotary_emb = type(rotary)(model.config).to(mesh.device_type)
    criterion = compiled(cross_entropy)

    def forward_backward(batch):
        loss = loss_of(model, batch, criterion)
        loss.backward()
        return loss.detach()

    return model, forward_backward


def shardweave(job, mesh, batch, budget):
    model = build(job)
    options = {"precision": sw.Precision(torch.bfloat16), "compile": not job["toy"]}
    return model, sw.parallelize(model, loss_of, batch, mesh, memory_budget=budget, **options)


def draw_weights(model):
    torch.manual_seed(dist.get_rank())
    with torch.no_grad():
        for parameter in model.parameters():
            local = parameter.to_local()
            local.normal_(std=0.02) if local.dim() > 1 else local.fill_(1)


def measure(job, name, model, forward_backward, batch):
    hardware = devices.current(job["device"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step():
        loss = forward_backward(batch)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    spans, losses = [], []
    for _ in range(WARMUP + STEPS):
        # A fake reduction leaves junk in the gradients, and a GPU multiplies NaN faster.
        draw_weights(model)
        start = hardware.record_event(timed=True)
        losses.append(step())
        spans.append((start, hardware.record_event(timed=True)))
    hardware.synchronize()
    if not torch.stack(losses).isfinite().all():
        raise SystemExit(f"{name}: the losses are not finite: {losses}")
    draw_weights(model)
    states = 3 * sum(parameter.to_local().nbytes for parameter in model.parameters())
    peak = states + hardware.peak_bytes(step)
    if job["profile"] and not dist.get_rank():
        draw_weights(model)
        with torch.profiler.profile() as profile:
            step()
            hardware.synchronize()
        kernels = profile.key_averages().table(
            "self_device_time_total", 70, max_name_column_width=90
        )
        with Path(job["profile"]).open("a") as file:
            print(name, kernels, sep="\n", file=file)
    loss = losses[-1].float().clone()
    figures = torch.tensor(
        [statistics.median(a.elapsed_time(b) for a, b in spans[WARMUP:]) / 1e3, peak],
        dtype=torch.float64,
        device=hardware.place,
    )
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    if job["ranks"] > 1:
        dist.all_reduce(loss.div_(job["ranks"]))
    return {"seconds": float(figures[0]), "bytes": int(figures[1]), "loss": float(loss)}


def compare(job):
    """On a rank: each peer, then shardweave within that peer's memory."""
    if job["ranks"] == 1:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=PLAYED_RANKS)
    mesh = sw.init(device=job["device"])
    hardware = devices.current(job["device"])
    generator = torch.Generator().manual_seed(dist.get_rank())
    tokens = torch.randint(
        build(job).config.vocab_size, (1, job["tokens"] + 1), generator=generator
    )
    batch = {"ids": tokens[:, :-1].clone(), "labels": tokens[:, 1:].clone()}
    batch = {key: tensor.to(hardware.place) for key, tensor in batch.items()}

    def run(name, make):
        began = time.monotonic()
        model, forward_backward = make()
        figures = measure(job, name, model, forward_backward, batch)
        if isinstance(forward_backward, sw.Step):
            prediction = forward_backward.plan.prediction
            figures["predicted"] = [prediction.step_seconds, prediction.peak_bytes]
            figures["plan"] = forward_backward.plan.summary()
        del model, forward_backward
        torch._dynamo.reset()
        gc.collect()
        hardware.return_freed_memory()
        if not dist.get_rank():
            print(f"{name}, in {time.monotonic() - began:.0f} s: {figures}", flush=True)
        return figures

    results = {}
    for checkpointing in job["checkpointing"]:
        peer = run(f"FSDP2, {checkpointing}", functools.partial(fsdp2, job, mesh, checkpointing))
        ours = functools.partial(shardweave, job, mesh, batch, peer["bytes"])
        results[checkpointing] = peer, run(f"shardweave, as {checkpointing}", ours)
    return hardware.model(), results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="A tiny model on the CPU, uncompiled.")
    parser.add_argument("--ranks", type=int, help="Default: one for each GPU.")
    parser.add_argument("--layers", type=int, help="Default: 32, or 4 for each of 2 to 7 GPUs.")
    parser.add_argument("--checkpointing", nargs="+", default=CHECKPOINTING, choices=CHECKPOINTING)
    parser.add_argument("--profile", help="A file for each candidate's table of kernels.")
    report = harness.Report(parser)
    options = report.options
    if not options.toy and not torch.cuda.is_available():
        sys.exit("There is no GPU. To try this script without one, pass --toy.")
    ranks = options.ranks or (1 if options.toy else torch.cuda.device_count())
    shards = PLAYED_RANKS if ranks == 1 else ranks
    job = vars(options) | {
        "ranks": ranks,
        "device": "cpu" if options.toy else "cuda",
        "tokens": 128 if options.toy else 8192,
        "layers": options.layers or (4 if options.toy else min(32, 4 * shards)),
    }
    threads = {"OMP_NUM_THREADS": str(max(1, os.cpu_count() // ranks // 2))}
    device, results = harness.launch(compare, ranks=ranks, environment=threads, job=job)[0]
    place = f"rank 0 of {shards}, with simulated peers" if ranks == 1 else f"{ranks} ranks"
    print(f"\n{device}, torch {torch.__version__}, {job['layers']} layers, {place}")
    rows = [
        (
            name,
            setting,
            f"{each['seconds'] * 1e3:,.0f} ms",
            f"{job['tokens'] / each['seconds']:,.0f}",
            size(each["bytes"]),
        )
        for setting, pair in results.items()
        for name, each in zip(("FSDP2", "shardweave"), pair)
    ]
    print(table(("trainer", "FSDP2's checkpointing", "step", "tokens/s per rank", "peak"), rows))
    for setting, (peer, ours) in results.items():
        # bf16 rounds differently in differently fused kernels.
        if abs(ours["loss"] - peer["loss"]) > 1e-3 * peer["loss"]:
            sys.exit(f"Losses differ: shardweave {ours['loss']}, FSDP2 {peer['loss']}")
        seconds, nbytes = ours["predicted"]
        report.at_least(f"{setting}: throughput over FSDP2", peer["seconds"] / ours["seconds"], 1.1)
        report.at_most(f"{setting}: memory over FSDP2", ours["bytes"] / peer["bytes"], 1)
        report.at_most(
            f"{setting}: error in predicted time", abs(seconds / ours["seconds"] - 1), 0.1
        )
        report.at_most(
            f"{setting}: error in predicted memory", abs(nbytes / ours["bytes"] - 1), 0.05
        )
    report.finish(judged=not options.toy)


if __name__ == "__main__":
    main()
