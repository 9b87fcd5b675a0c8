"""A loop on Accelerate. Run: torchrun --nproc-per-node 2 examples/accelerate_loop.py FOLDER"""

import sys

import torch
from torch.utils.data import DataLoader
from toy import Toy, batch, loss_fn

from shardweave.integrations.accelerate import Accelerator  # In place of Accelerate's own.

accelerator = Accelerator(gradient_accumulation_steps=2)
model = Toy()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
loader = DataLoader(torch.cat([batch(number) for number in range(20)]), batch_size=4, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for ids in loader:
    with accelerator.accumulate(model):
        loss = loss_fn(model, ids)
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            accelerator.print(f"loss {accelerator.gather(loss).mean():.3f}")
        optimizer.step()
        optimizer.zero_grad()
accelerator.save_model(model, sys.argv[1])
