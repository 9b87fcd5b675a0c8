"""Tensor parallelism on two ranks: shardweave beside DTensor's and transformers' own plans."""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path
from unittest import mock

import harness
import torch
import torch.distributed as dist
import workloads
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn import functional
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers.distributed import DistributedConfig

import shardweave as sw
from shardweave import passes

TOKENS = (4, 256)  # Both ranks read the same batch.
OURS = {"shardweave, 1 micro-batch": 1, "shardweave, 2 micro-batches": 2}
PEERS = [
    f"{plan} {mode}"
    for plan in ("dtensor", "dtensor loss", "dtensor sequence loss", "transformers")
    for mode in ("eager", "compiled")
]
TARGETS = {"1gbit": 1.3, "loopback": 1.1}


def write_model(folder):
    sw.init(device="cpu")
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 6}
    config = workloads.LlamaConfig(vocab_size=2048, num_attention_heads=8, use_cache=False, **sizes)
    workloads.logging.disable_progress_bar()
    workloads.LlamaForCausalLM(config).save_pretrained(folder)


def load(folder, **options):
    workloads.logging.disable_progress_bar()
    return workloads.LlamaForCausalLM.from_pretrained(folder, **options).train()


def dtensor_plan(splits_sequence, splits_loss):
    """As torchtitan's. An input becomes a DTensor once, so its gradient is summed only once."""
    between = Shard(1) if splits_sequence else Replicate()
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "model.layers.*.self_attn": PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": between},
            desired_input_kwarg_layouts={"hidden_states": Replicate()},
        ),
        "model.layers.*.mlp": PrepareModuleInput(
            input_layouts=between, desired_input_layouts=Replicate()
        ),
        "lm_head": ColwiseParallel(
            input_layouts=between,
            output_layouts=Shard(-1) if splits_loss else Replicate(),
            use_local_output=not splits_loss,
        ),
    }
    columns = ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
    plan |= {f"model.layers.*.{name}_proj": ColwiseParallel() for name in columns}
    for name in ("self_attn.o", "mlp.down"):
        plan[f"model.layers.*.{name}_proj"] = RowwiseParallel(output_layouts=between)
    if splits_sequence:
        norms = ("layers.*.input_layernorm", "layers.*.post_attention_layernorm", "norm")
        plan |= {f"model.{name}": SequenceParallel() for name in norms}
    return plan


def dtensor_backward(model, splits_loss):
    """The model's own forward would take a rank's share of the sequence for all of it."""

    def forward_backward(ids):
        # A copy, since backward fails if a compiled block is given a collective still in flight.
        hidden = model.model.embed_tokens(ids).clone()
        angles = model.model.rotary_emb(hidden, torch.arange(ids.shape[1])[None])
        for block in model.model.layers:
            hidden = block(hidden, position_embeddings=angles)
        logits = model.lm_head(model.model.norm(hidden))
        labels = functional.pad(ids[:, 1:], (0, 1), value=-100)
        with loss_parallel() if splits_loss else contextlib.nullcontext():
            loss = functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
            loss.backward()
        return loss.detach().full_tensor() if splits_loss else loss.detach()

    return forward_backward


def peer(name, folder, mesh):
    kind, *words = name.split()
    if kind == "transformers":
        model = load(folder, distributed_config=DistributedConfig(tp_plan="auto", tp_size=2))
        forward_backward = workloads.backward_through(model)
    else:
        plan = dtensor_plan("sequence" in words, "loss" in words)
        model = parallelize_module(load(folder), mesh["tensor"], plan)
        forward_backward = dtensor_backward(model, "loss" in words)
    if "compiled" in words:
        for block in model.model.layers:
            block.compile()
    # One fused kernel cannot update both plain tensors and DTensors.
    groups = [
        {"params": [p for p in model.parameters() if isinstance(p, DTensor) == is_split]}
        for is_split in (False, True)
    ]
    return workloads.optimized(groups, forward_backward, workloads.batches(model, TOKENS, 0))


def ours(microbatches, folder, mesh):
    model = load(folder)
    batch = workloads.batches(model, TOKENS, 0)
    step = sw.parallelize(model, workloads.loss_fn, batch(0), mesh, microbatches=microbatches)
    return workloads.optimized(model.parameters(), step, batch)


def time_steps(folder, peers, rounds):
    # On some processors only shardweave would multiply on oneDNN. All get torch's default kernels.
    torch.backends.mkldnn.enabled = False
    # The peers' blocks are all one function to the compiler, which must not give up on the last.
    torch._dynamo.config.recompile_limit = 64
    mesh = sw.init(tensor=2, device="cpu")
    steps = {name: ours(count, folder, mesh) for name, count in OURS.items()}
    plans = {name: str(step.forward_backward.plan) for name, step in steps.items()}
    steps |= {name: peer(name, folder, mesh) for name in peers}
    return harness.interleave(steps, rounds, alternate=True), plans


class Analysed(BaseException):
    """Ends `parallelize` early, as this host could not hold the model."""


def analysis(report):
    """Both passes that follow axes, on a Llama 3 70B shape, for the first of 8 ranks."""
    analysing = [passes.tensor.split_tensors, passes.chunks.chunk_losses]

    def timed(graph, context):
        began = time.perf_counter()
        for rewrite in analysing:
            rewrite(graph, context)
            graph.renumber()
        raise Analysed(time.perf_counter() - began, graph.own_share)

    config = workloads.LlamaConfig.from_json_file(Path(__file__).parent / "shapes/llama3-70b.json")
    config.use_cache = False
    before = passes.PASSES[: passes.PASSES.index(analysing[0])]
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    for tensor in (8, 1):
        with torch.device("meta"):
            model = workloads.LlamaForCausalLM(config)
        mesh, ids = sw.init(tensor=tensor, device="cpu"), torch.zeros(1, 8192, dtype=torch.long)
        try:
            with mock.patch.object(passes, "PASSES", [*before, timed]):
                sw.parallelize(model, workloads.loss_fn, ids, mesh, compile=False)
        except Analysed as done:
            seconds, share = done.args
            print(f"70B, tensor={tensor}: a rank has {share:.3f} of the matrix arithmetic")
            report.at_most(f"70B, tensor={tensor}: seconds of analysis", seconds, 5)


def speed(report):
    with tempfile.TemporaryDirectory() as folder:
        harness.launch(write_model, ranks=1, folder=folder)
        job = {"folder": folder, "peers": report.options.peer, "rounds": report.options.rounds}
        for link in report.links():
            results, plans = harness.launch(time_steps, link, **job)[0]
            for name, plan in plans.items():
                print(f"\n{name}, {link}:\n{plan}")
            report.show(link, results)
            harness.require_equal_losses(results)
            seconds = {name: each["seconds"] for name, each in results.items()}
            best, rival = (min(names, key=seconds.get) for names in (OURS, report.options.peer))
            ratio = seconds[rival] / seconds[best]
            report.at_least(f"{link}: {best} over {rival}", ratio, TARGETS[link])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--link", nargs="+", default=harness.LINKS, choices=harness.LINKS)
    parser.add_argument("--peer", nargs="+", default=PEERS, choices=PEERS)
    parser.add_argument("--rounds", type=int, default=7, help="how many steps of each are timed")
    parts = {part.__name__: part for part in (speed, analysis)}
    report = harness.Report(parser, list(parts))
    for name in report.options.part:
        parts[name](report)
    report.finish()
