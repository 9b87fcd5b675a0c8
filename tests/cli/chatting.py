"""Tiny tokenizers and conversations, and the loss that plain transformers gives for them."""

import json
import random
from pydoc_data.topics import topics

import tokenizers
import torch
from transformers import PreTrainedTokenizerFast

from shardweave.cli.data.datasets import Dataset
from shardweave.cli.data.formats import Choice
from shardweave.cli.data.sources import Source

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
PROSE = topics["specialnames"]


def tokenizer(template=CHATML, kind=tokenizers.ByteLevelBPETokenizer):
    learned = kind()
    special = ["<eos>", "<|start|>", "<|end|>", "<unk>"]
    learned.train_from_iterator([PROSE], 400, show_progress=False, special_tokens=special)
    parsed = tokenizers.Tokenizer.from_str(learned.to_str())
    return PreTrainedTokenizerFast(
        tokenizer_object=parsed, eos_token="<eos>", chat_template=template
    )


def turns(*contents):
    """The user and the assistant in turn."""
    roles = ("user", "assistant")
    return [{"role": roles[index % 2], "content": each} for index, each in enumerate(contents)]


def conversations(count, seed=0):
    """Of one or two answers, which differ widely in length."""
    draw, words = random.Random(seed), PROSE.split()[:60]

    def sentence():
        return " ".join(draw.choices(words, k=draw.choice([1, 2, 7])))

    return [turns(*(sentence() for _ in range(draw.choice([2, 4])))) for _ in range(count)]


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def opened(location, **choice):
    return Dataset(Source(str(location), Choice(**choice)))


@torch.no_grad()
def plain_loss(model, own_tokenizer, held_out):
    """Conversation by conversation, with the answers that a marked copy of CHATML gives."""
    marked = (
        "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}<|end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|end|>{% endif %}{{ '\n' }}{% endfor %}"
    )
    total = scored = 0
    for messages in held_out:
        encoded = own_tokenizer.apply_chat_template(
            messages, chat_template=marked, return_assistant_tokens_mask=True, return_tensors="pt"
        )
        ids, mask = encoded["input_ids"], encoded["assistant_masks"]
        total += float(model(ids, labels=ids.masked_fill(mask == 0, -100)).loss) * int(mask.sum())
        scored += int(mask.sum())
    return total / scored
