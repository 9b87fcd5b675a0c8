"""A classifier with accuracy and predictions. Run: torchrun --nproc-per-node 2 examples/classifier.py"""

import torch
from torch import nn
from toy import Block

import shardweave as sw


def points(seed, index=0, count=1):
    """Slice `index` of `count` of some points. The class is the largest of four coordinates."""
    x = torch.randn(256, 32, generator=torch.Generator().manual_seed(seed)).chunk(count)[index]
    return {"x": x, "labels": x[:, :4].argmax(1)}


def loss_fn(model, batch):
    logits, labels = model(batch["x"]), batch["labels"]
    guesses = logits.argmax(1)
    accuracy = (guesses == labels).sum(), len(labels)
    loss = nn.functional.cross_entropy(logits, labels)
    return sw.Result(loss, metrics={"accuracy": accuracy}, outputs=guesses)


mesh = sw.init(pipeline=2)
model, own = nn.Sequential(Block(), Block(), nn.Linear(32, 4)), sw.data_rank(mesh)
step = sw.parallelize(model, loss_fn, points(0, *own), mesh, microbatches=4, compile=False)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)
for number in range(40):
    loss = step(points(number, *own))
    optimizer.step()
    optimizer.zero_grad()
    print(f"accuracy {step.metrics['accuracy']:.2f}, loss {loss.item():.3f}")

held_out = points(1000, *own)
step.evaluate(held_out)
print(f"held-out accuracy {step.metrics['accuracy']:.2f}, guesses {step.outputs[:8].tolist()}")
chances = step.predict(lambda model, x: model(x).softmax(1), held_out["x"][:1])
print(f"without labels: {[round(chance, 2) for chance in chances[0].tolist()]}")
