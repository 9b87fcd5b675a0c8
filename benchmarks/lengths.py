"""A Mamba, whose graph depends on the length, beside eager `shard` when every step has a new length."""

import argparse
import copy
import random
import statistics

import harness
import torch
from transformers import MambaConfig, MambaForCausalLM

import shardweave as sw

ROUNDS = 20


def loss_fn(model, ids):
    return model(input_ids=ids, labels=ids).loss


def time_both():
    mesh = sw.init(device="cpu")
    torch.manual_seed(0)
    planned = MambaForCausalLM(MambaConfig(vocab_size=4096, hidden_size=256, num_hidden_layers=4))
    eager = sw.shard(copy.deepcopy(planned), mesh)
    lengths = random.Random(0).sample(range(48, 96), 48)

    def batch(number):
        generator = torch.Generator().manual_seed(2 * number + sw.data_rank(mesh)[0])
        return torch.randint(4096, (4, lengths[number]), generator=generator)

    # Compiling the example's unrolled loop would take minutes, and no timed step uses that graph.
    step = sw.parallelize(planned, loss_fn, batch(0), mesh, compile=False)

    def planned_step(number):
        planned.zero_grad()
        return step(batch(number))

    def eager_step(number):
        eager.zero_grad()
        loss = loss_fn(eager, batch(number))
        loss.backward()
        return loss.detach()

    # Whichever meets a new length first grows the heap for both, so they take turns at that.
    steps = {"parallelize": planned_step, "shard": eager_step}
    results = harness.interleave(steps, ROUNDS, alternate=True)
    return results, step.plan.summary().get("run eagerly", "nothing")


if __name__ == "__main__":
    report = harness.Report(argparse.ArgumentParser(description=__doc__))
    results, eager_modules = harness.launch(time_both)[0]
    harness.require_equal_losses(results)
    report.show("Mamba, 2 ranks", results)
    print(f"Run eagerly: {eager_modules}")
    # Round by round, as a step's time grows with the square of its length.
    pairs = zip(results["parallelize"]["rounds"], results["shard"]["rounds"])
    ratio = statistics.median(ours / theirs for ours, theirs in pairs)
    report.at_most("a step's time over eager shard", ratio, 1)
    report.finish()
