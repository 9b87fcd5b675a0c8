"""What running the head and the loss in chunks saves in memory, and what it costs in time."""

import copy
from unittest import mock

import harness
import torch
import workloads
from torch.nn import functional

import shardweave as sw
from shardweave import _torch
from shardweave.passes import chunks
from shardweave.report.units import size

THIN_TOKENS = 4, 512


def thin_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 2}
    config = workloads.LlamaConfig(
        vocab_size=60_000, num_attention_heads=4, use_cache=False, **sizes
    )
    return workloads.LlamaForCausalLM(config)


def capped_with_z_loss(model, ids):
    logits = 30 * torch.tanh(model(ids).logits[:, :-1] / 30)
    loss = functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), label_smoothing=0.1)
    return loss + 1e-4 * logits.logsumexp(-1).square().mean()


def distillation(model, ids):
    with torch.no_grad():
        wanted = model(ids.flip(0)).logits.softmax(-1)
    return functional.kl_div(model(ids).logits.log_softmax(-1), wanted, reduction="batchmean")


def preferences(model, ids):
    logs = model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])
    chosen, rejected = logs.sum((1, 2)).chunk(2)
    return -functional.logsigmoid(0.1 * (chosen - rejected)).mean()


LOSSES = {
    "cross-entropy": workloads.loss_fn,
    "capped, smoothed, with z-loss": capped_with_z_loss,
    "distillation": distillation,
    "DPO": preferences,
    "DPO within 400MiB": preferences,
}
BUDGETS = {"DPO within 400MiB": "400MiB"}


def thin_peaks(name):
    """Of tensors: the parameters and Adam's moments, plus the most that a step allocates."""
    model, loss_fn = thin_model(), LOSSES[name]
    batch = workloads.batches(model, THIN_TOKENS, 0)
    plain = copy.deepcopy(model)
    state = 3 * sum(parameter.nbytes for parameter in model.parameters())

    def backward(ids):
        loss = loss_fn(plain, ids)
        loss.backward()
        return loss.detach()

    ours = sw.parallelize(
        model, loss_fn, batch(0), sw.init(device="cpu"), memory_budget=BUDGETS.get(name)
    )
    steps = {
        "plain": workloads.optimized(plain.parameters(), backward, batch),
        "shardweave": workloads.optimized(model.parameters(), ours, batch),
    }
    results = harness.interleave(steps, rounds=5)
    harness.require_equal_losses(results)
    for candidate, step in steps.items():
        results[candidate]["bytes"] = state + _torch.peak_cpu_bytes(lambda: step(0))  # noqa: B023
    return results


def smol_steps():
    mesh = sw.init(device="cpu")
    steps = {"chunked": workloads.trainer("shardweave", "smol", mesh)}
    with mock.patch.object(chunks, "SMALLEST_LOGITS", float("inf")):
        steps["whole logits"] = workloads.trainer("shardweave", "smol", mesh)
    return harness.interleave(steps, rounds=7, alternate=True)


def thin(report):
    for name in LOSSES:
        (results,) = harness.launch(thin_peaks, ranks=1, name=name)
        report.show(f"thin, {name}", results)
        ours, plain = (results[candidate]["bytes"] for candidate in ("shardweave", "plain"))
        print(f"peak tensor memory {size(ours)}, and {size(plain)} in plain PyTorch")
        report.at_most(f"thin, {name}: peak tensor memory over plain PyTorch", ours / plain, 0.2)


def smol(report):
    harness.smol_folder()
    results = harness.launch(smol_steps)[0]
    report.show("smol, loopback", results)
    harness.require_equal_losses(results)
    ratio = results["chunked"]["seconds"] / results["whole logits"]["seconds"]
    report.at_most("smol: step time over that with whole logits", ratio, 1)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (thin, smol)}
    report = harness.Report(__doc__, list(parts))
    for name in report.options.part:
        parts[name](report)
    report.finish()
