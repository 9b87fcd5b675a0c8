"""DPO with a frozen reference model, and then greedy decoding in the same pipeline.

Run: torchrun --nproc-per-node 2 examples/dpo.py
"""

import copy

import torch
from torch import nn
from toy import Toy, batch

import shardweave as sw

BETA = 0.1


def pairs(number, index, count):
    """Counting upwards is preferred to jumping about."""
    chosen = batch(number, index, count)
    rejected = torch.randint(64, chosen.shape, generator=torch.Generator().manual_seed(number))
    return {"chosen": chosen, "rejected": rejected}


def log_probability(model, ids):
    return model(ids[:, :-1]).log_softmax(-1).gather(-1, ids[:, 1:, None]).sum((1, 2))


def loss_fn(models, batch):
    ids = torch.cat([batch["chosen"], batch["rejected"]])
    with torch.no_grad():
        baseline = log_probability(models["reference"], ids)
    chosen, rejected = (BETA * (log_probability(models["policy"], ids) - baseline)).chunk(2)
    margin = chosen - rejected
    metrics = {"margin": margin.mean(), "preferred": (margin > 0).float().mean()}
    return sw.Result(-nn.functional.logsigmoid(margin).mean(), metrics=metrics)


def next_token(models, ids):
    return models["policy"](ids)[:, -1:].argmax(-1)


mesh = sw.init(pipeline=2)
policy, own = Toy(), sw.data_rank(mesh)
# As parts of one model, both are sharded and planned together.
models = nn.ModuleDict({"reference": copy.deepcopy(policy).requires_grad_(False), "policy": policy})
step = sw.parallelize(models, loss_fn, pairs(0, *own), mesh, microbatches=4, compile=False)
optimizer = torch.optim.AdamW([{"params": policy.parameters()}], lr=1e-2)
for number in range(30):
    loss = step(pairs(number, *own))
    optimizer.step()
    optimizer.zero_grad()
    margin, preferred = step.metrics["margin"], step.metrics["preferred"]
    print(f"margin {margin:.2f}, preferred {preferred:.0%}, loss {loss.item():.3f}")

ids = torch.tensor([[7]], device=mesh.device_type)
for _ in range(8):
    ids = torch.cat([ids, step.predict(next_token, ids)], 1)
print(f"after 7 it writes {ids[0, 1:].tolist()}")
