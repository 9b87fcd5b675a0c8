"""TRL's trainers through `with_shardweave`, beside themselves in one process."""

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl
from ranks import on_ranks

import shardweave as sw

from .training import PIPELINED, SHARDED, SIZES, VOCABULARY, llama, on, outcome, same, trainer_of


def tokenizer():
    words = {f"w{number}": number for number in range(VOCABULARY)}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="w0", eos_token="w1"
    )


def texts(count, *columns):
    draw = torch.Generator().manual_seed(count)

    def text():
        length = int(torch.randint(2, 5, (), generator=draw))
        return "".join(f"w{n} " for n in torch.randint(2, VOCABULARY, (length,), generator=draw))

    return datasets.Dataset.from_list([{name: text() for name in columns} for _ in range(count)])


def sft_run(layout, folder, adapted=False, experts=False, **arguments):
    model = llama()
    if experts:
        config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=3)
        model = transformers.MixtralForCausalLM(config)
    trainer = trainer_of(
        trl.SFTTrainer,
        layout,
        folder,
        {"eval_strategy": "epoch", "pad_to_multiple_of": 10, **arguments},
        config=trl.SFTConfig,
        model=model,
        processing_class=tokenizer(),
        train_dataset=texts(14, "prompt", "completion"),
        eval_dataset=texts(6, "prompt", "completion"),
        peft_config=peft.LoraConfig(r=2, init_lora_weights=False) if adapted else None,
    )
    trainer.train()
    assert layout is None or trainer.step.is_captured
    return outcome(trainer, is_padded=True)


@pytest.mark.parametrize(
    ("layout", "case"),
    [
        (SHARDED, {"adapted": True}),
        (PIPELINED, {"experts": True, "loss_type": "dft"}),
        (SHARDED, {"packing": True, "max_length": 20}),
    ],
    ids=["LoRA", "pipelined experts", "packed"],
)
def test_sft_is_captured(layout, case, tmp_path):
    same(on(2, sft_run, layout=layout, folder=tmp_path, **case), sft_run(None, tmp_path, **case))


def dpo_run(layout, folder, adapted, **arguments):
    columns = "prompt", "chosen", "rejected"
    trainer = trainer_of(
        trl.DPOTrainer,
        layout,
        folder,
        {"eval_strategy": "epoch", "beta": 1.0, **arguments},
        config=trl.DPOConfig,
        model=llama(),
        ref_model=None if adapted else llama(initializer_range=0.05),
        processing_class=tokenizer(),
        train_dataset=texts(15, *columns),
        eval_dataset=texts(6, *columns),
        peft_config=peft.LoraConfig(r=2, init_lora_weights=False) if adapted else None,
    )
    trainer.train()
    return outcome(trainer, is_padded=True)


@pytest.mark.parametrize("adapted", [False, True], ids=["reference model", "LoRA"])
def test_dpo(adapted, tmp_path):
    expected = dpo_run(None, tmp_path, adapted)
    same(on(2, dpo_run, layout=SHARDED, folder=tmp_path, adapted=adapted), expected)


def grpo_run(folder):
    trainer = trainer_of(
        trl.GRPOTrainer,
        SHARDED,
        folder,
        {"num_generations": 2, "max_completion_length": 30},
        config=trl.GRPOConfig,
        model=llama(),
        processing_class=tokenizer(),
        train_dataset=texts(4, "prompt"),
        reward_funcs=lambda completions, **_: [float(len(each)) for each in completions],
    )
    trainer.train()
    return outcome(trainer)


def test_grpos_ranks_generate_to_different_lengths(tmp_path):
    first, second = on(2, grpo_run, folder=tmp_path)
    same([second], first)
    logged = first["logs"][0]
    assert logged["completions/min_length"] < logged["completions/max_length"]
    assert not torch.equal(first["weights"]["lm_head.weight"], llama().lm_head.weight)


@on_ranks(2)
def test_what_dpo_refuses(tmp_path):
    sw.init(device="cpu")
    with pytest.raises(sw.ShardweaveError, match=r"pipeline needs a captured step.*DPOTrainer"):
        dpo_run(PIPELINED, tmp_path, adapted=True)
    with pytest.raises(sw.ShardweaveError, match="needs a dataset that is in files"):
        dpo_run(SHARDED, tmp_path, adapted=True, precompute_ref_log_probs=True)
