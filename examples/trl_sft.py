"""TRL's SFTTrainer with LoRA. Run: torchrun --nproc-per-node 2 examples/trl_sft.py FOLDER"""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from toy import batch
from toy_llama import llama, tokenizer
from trl import SFTConfig, SFTTrainer

from shardweave.integrations.transformers import with_shardweave

sequences = torch.cat([batch(number) for number in range(20)]).tolist()
trainer = with_shardweave(SFTTrainer)(
    llama(),
    SFTConfig(sys.argv[1], learning_rate=1e-2, num_train_epochs=1, logging_steps=2, bf16=False),
    train_dataset=Dataset.from_dict({"text": [" ".join(map(str, each)) for each in sequences]}),
    processing_class=tokenizer(),
    peft_config=LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"]),
    shardweave={"compile": False},
)
trainer.train()
trainer.save_model()  # The adapter, which opens with PEFT.
