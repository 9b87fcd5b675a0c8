"""Teaches a small chat model to write numbers in words, with `shardweave train` on 2 ranks.

python examples/demo.py [folder]
"""

import json
import logging
import random
import subprocess
import sys
import time
from pathlib import Path

import tokenizers
import torch
import transformers
from tokenizers import pre_tokenizers

EXAMPLES, QUESTIONS, SHOWN = 40_000, 200, 8
SETTINGS = """\
model = "untrained"
output = "run"
ranks = 2
device = "cpu"
chat-template = "plain"
steps = 600
seq-len = 96
global-batch = 12
lr = 3e-3
eval-every = 100
compile = false
"""
SMALL = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
fifteen sixteen seventeen eighteen nineteen"""
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"


def in_words(number):
    for size, name in ((1000, "thousand"), (100, "hundred")):
        if number >= size:
            many, rest = divmod(number, size)
            return f"{in_words(many)} {name}" + (f" {in_words(rest)}" if rest else "")
    if number >= 20:
        tens, rest = divmod(number, 10)
        return TENS.split()[tens - 2] + (f"-{in_words(rest)}" if rest else "")
    return SMALL.split()[number]


def conversation(number):
    return [
        {"role": "user", "content": f"Spell {number:,}"},
        {"role": "assistant", "content": in_words(number)},
    ]


def write_inputs(folder, trained, held_out):
    """The data, the settings, and a model without weights, which is trained from scratch."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, numbers in (("train.jsonl", trained), ("test.jsonl", held_out)):
        rows = (json.dumps({"messages": conversation(number)}) + "\n" for number in numbers)
        (folder / name).write_text("".join(rows))
    (folder / "settings.toml").write_text(SETTINGS)

    # A token for each digit and for each word.
    learned = tokenizers.Tokenizer(tokenizers.models.BPE())
    splits = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False)]
    learned.pre_tokenizer = pre_tokenizers.Sequence(splits)
    learned.decoder = tokenizers.decoders.ByteLevel()
    texts = (f"User:\nSpell {n:,}\nAssistant:\n{in_words(n)}" for n in trained[:2000])
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<|end|>"], show_progress=False)
    learned.train_from_iterator(texts, trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=learned, eos_token="<|end|>")
    tokenizer.save_pretrained(folder / "untrained")
    transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=96,
        intermediate_size=192,
        num_hidden_layers=3,
        num_attention_heads=4,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    ).save_pretrained(folder / "untrained")


def train(folder):
    """Runs the command, and shows only its held-out losses. All that it says goes to a log."""
    flags = "--config settings.toml --data train.jsonl --eval-data test.jsonl"
    print(f"In {folder}:\n  shardweave train {flags}\n")
    command = [sys.executable, "-m", "shardweave", "train", *flags.split()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    said = []
    with subprocess.Popen(command, cwd=folder, **pipes) as process:
        for line in process.stdout:
            said.append(line)
            words = line.split()
            if line.startswith("Held-out loss before"):
                print("The loss on numbers that it is never shown. Lower is better.")
                print(f"  at the start     {words[-1]}", flush=True)
            elif line.startswith("step") and "held-out loss" in line:
                print(f"  step {words[1]:<11} {words[-1]}", flush=True)
            elif line.startswith("Resuming"):
                print(f"It has been trained before. To start again, delete {folder}.", flush=True)
    (folder / "log.txt").write_text("".join(said))
    if process.returncode:
        sys.exit("".join(said[-10:]))


def answers(folder, numbers):
    """From here on it is an ordinary transformers model."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    questions = [conversation(number)[:1] for number in numbers]
    asked = tokenizer.apply_chat_template(
        questions, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        written = model.generate(**asked, max_new_tokens=20, pad_token_id=tokenizer.pad_token_id)
    return tokenizer.batch_decode(
        written[:, asked["input_ids"].shape[1] :], skip_special_tokens=True
    )


def main():
    began = time.monotonic()
    logging.disable(logging.WARNING)  # What libraries say of each other as they are imported.
    transformers.logging.disable_progress_bar()
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/numbers")
    numbers = random.Random(0).sample(range(1_000_000), QUESTIONS + EXAMPLES)
    held_out, trained = numbers[:QUESTIONS], numbers[QUESTIONS:]
    print("Teaching a small chat model, on 2 ranks, to write numbers below a million in words.")
    write_inputs(folder, trained, held_out)
    train(folder)

    print("\nIts answers to questions that it has never seen:")
    right = 0
    for index, (number, answer) in enumerate(
        zip(held_out, answers(folder / "run/model", held_out))
    ):
        is_right = answer == in_words(number)
        right += is_right
        if index < SHOWN:
            print(f"  Spell {number:<9,} {'right' if is_right else 'wrong'}  {answer}")
    print(f"\n{right} of {QUESTIONS} answers are right ({right / QUESTIONS:.1%}).")
    print(
        f"That took {time.monotonic() - began:.0f} s. The loss curves are in {folder}/run/curves.html."
    )
    if right < 0.9 * QUESTIONS:
        sys.exit("That is fewer than expected, so something is wrong. See log.txt in that folder.")


if __name__ == "__main__":
    main()
