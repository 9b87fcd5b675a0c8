"""Fine-tunes SmolLM2-135M-Instruct on a ShareGPT file in four ways, and checks each by transformers."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPE = ["--model", MODEL, "--seq-len", "256", "--global-batch", "4", "--epochs", "1"]
LORA, PIPELINE = ["--lora-rank", "16"], ["--pipeline", "2"]
RUNS = {
    "LoRA, sharded": LORA,
    "LoRA, pipelined": LORA + PIPELINE,
    "full, sharded": [],
    "full, pipelined": PIPELINE,
}
ROLES = {"system": "system", "human": "user", "gpt": "assistant"}


@torch.no_grad()
def plain_loss(model, tokenizer, conversations):
    """One conversation at a time. An answer lies between its prompt and the newline that ends it."""
    total = scored = 0
    for messages in conversations:
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
        labels = torch.full_like(ids, -100)
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                prompt = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True)
                answered = tokenizer.apply_chat_template(messages[: index + 1])
                answer = slice(len(prompt["input_ids"]), len(answered["input_ids"]) - 1)
                labels[:, answer] = ids[:, answer]
        count = int((labels != -100).sum())
        total += float(model(ids, labels=labels).loss) * count
        scored += count
    return total / scored


def check(name, conversations):
    """Prints its answer to the first question, and returns its loss."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    question = conversations[0][:1]
    asked = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**asked, max_new_tokens=60)[0, asked["input_ids"].shape[1] :]
    print(f"{question[0]['content']!r}: {tokenizer.decode(written)!r}", flush=True)
    return plain_loss(model, tokenizer, conversations)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Such as FastChat's data/dummy_conversation.json.")
    report = harness.Report(parser, parts=list(RUNS))
    records = json.loads(report.options.data.read_text())
    held_out = [
        [{"role": ROLES[turn["from"]], "content": turn["value"]} for turn in each["conversations"]]
        for each in records[-min(256, len(records) // 20) :]
    ]
    before = check(MODEL, held_out)
    for name in report.options.part:
        with tempfile.TemporaryDirectory() as folder:
            flags = [*RECIPE, *RUNS[name], "--data", report.options.data, "--output", folder]
            subprocess.run([sys.executable, "-m", "shardweave", "train", *flags], check=True)
            rows = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))
            after = check(Path(folder, "merged" if "LoRA" in name else "model"), held_out)
        first, last = rows[0]["initial_held_out_loss"], rows[-1]["held_out_loss"]
        print(f"{name}: {first:.7f} to {last:.7f}, and by transformers {before:.7f} to {after:.7f}")
        report.at_most(f"{name}: error of the first held-out loss", abs(first / before - 1), 1e-5)
        report.at_most(f"{name}: error of the last held-out loss", abs(last / after - 1), 1e-4)
    report.finish()
