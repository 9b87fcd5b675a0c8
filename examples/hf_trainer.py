"""transformers' Trainer, as a pipeline. Run: torchrun --nproc-per-node 2 examples/hf_trainer.py FOLDER"""

import sys

import torch
from toy import batch
from toy_llama import llama
from transformers import TrainingArguments

from shardweave.integrations.transformers import Trainer  # In place of transformers' own.

arguments = TrainingArguments(
    sys.argv[1],
    per_device_train_batch_size=4,
    gradient_accumulation_steps=4,  # These become the pipeline's micro-batches.
    learning_rate=1e-2,
    num_train_epochs=1,
    logging_steps=2,
)
data = [{"input_ids": ids, "labels": ids} for ids in torch.cat([batch(n) for n in range(20)])]
trainer = Trainer(
    llama(), arguments, train_dataset=data, shardweave={"pipeline": 2, "compile": False}
)
trainer.train()
trainer.save_model()  # It opens with from_pretrained.
