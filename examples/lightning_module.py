"""A LightningModule, sharded by one argument. Run: python examples/lightning_module.py FOLDER

Lightning starts the two ranks. `torchrun --nproc-per-node 2` works as well.
"""

import sys

import lightning
import torch
from torch.utils.data import DataLoader
from toy import Toy, batch, loss_fn

from shardweave.integrations.lightning import Strategy


class Counter(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Toy()

    def training_step(self, ids):
        return loss_fn(self.model, ids)

    def validation_step(self, ids):
        self.log("val_loss", loss_fn(self.model, ids))

    def on_train_epoch_end(self):
        self.print(f"loss {self.trainer.callback_metrics['val_loss']:.3f}")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


trainer = lightning.Trainer(
    strategy=Strategy(),
    devices=2,
    max_epochs=5,
    gradient_clip_val=1.0,
    default_root_dir=sys.argv[1],
    enable_progress_bar=False,
)
sequences = torch.cat([batch(number) for number in range(4)])
training, held_out = sequences[:51], sequences[51:]
trainer.fit(Counter(), DataLoader(training, 8, shuffle=True), DataLoader(held_out, 8))
if trainer.is_global_zero:  # The file is Lightning's own, and opens in one process.
    plain = Counter.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    print(f"saved {sum(parameter.numel() for parameter in plain.parameters())} values")
