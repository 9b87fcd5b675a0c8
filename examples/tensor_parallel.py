"""Tensor parallelism with no plan. Run: torchrun --nproc-per-node 2 examples/tensor_parallel.py"""

import torch
from torch import nn
from toy import batch, loss_fn

import shardweave as sw


class Block(nn.Module):
    """Nothing here knows of ranks. The fused Q, K and V are found in the graph."""

    def __init__(self, width=32, heads=4):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        thirds = self.qkv(self.norm(x)).chunk(3, -1)
        query, key, value = (
            each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in thirds
        )
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


mesh = sw.init(tensor=2)  # Ranks that are left over shard.
model = nn.Sequential(nn.Embedding(64, 32), Block(), Block(), nn.LayerNorm(32), nn.Linear(32, 64))
own = sw.data_rank(mesh)  # Tensor ranks read the same slice.
# With two micro-batches, one computes while the other communicates.
step = sw.parallelize(model, loss_fn, batch(0, *own), mesh, microbatches=2)
print(step.plan)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for number in range(20):
    loss = step(batch(number, *own))
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.3f}")
