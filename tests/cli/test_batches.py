"""From a data set to its stored tokens, and from those to batches."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from pretrained import llama, randomised
from transformers import AutoTokenizer

from cli import chatting
from cli.chatting import PROSE, conversations, opened, plain_loss, turns, write_lines
from shardweave import ShardweaveError
from shardweave.cli import architectures, language
from shardweave.cli.data import packing, seams, summary, tokenising
from shardweave.cli.data.batches import IGNORED
from shardweave.cli.data.sequences import Sequences
from shardweave.cli.data.stored import SCORED, Conversations, read_tokens

RELEASED = Path(__file__).parents[1] / "data" / "run-format-1"
WHOLE = (0, 1)


def tokenise(folder, rows, tokenizer, seq_len=128):
    dataset = opened(write_lines(folder / "a.jsonl", rows))
    counts = tokenising.tokenise(dataset, tokenizer, seq_len, folder / "tokens", lambda _: None)
    return dataset, counts


def test_text_gives_the_checksum_and_the_tokens_of_the_first_release(tmp_path):
    dataset, run = opened(RELEASED / "text.txt"), RELEASED / "run"
    assert dataset.fingerprint(lambda _: None) == json.loads((run / "run.json").read_text())["data"]
    tokenizer = AutoTokenizer.from_pretrained(run / "tokenizer")
    tokenising.tokenise(dataset, tokenizer, 16, tmp_path / "tokens", lambda _: None)
    assert (tmp_path / "tokens").read_bytes() == (run / "tokens.bin").read_bytes()


KINDS = [tokenizers.ByteLevelBPETokenizer, tokenizers.SentencePieceBPETokenizer]


@pytest.mark.parametrize("kind", KINDS)
def test_long_documents_on_several_cores_give_the_tokens_of_the_whole(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(seams, "_PIECE_CHARACTERS", 300)
    monkeypatch.setattr(tokenising, "_BATCH_CHARACTERS", 3000)
    tokenizer = chatting.tokenizer(kind=kind)
    texts = [PROSE.strip(), "short", "1" * 1000 + "字，" * 500, "a<|end|>" * 300]
    _, counts = tokenise(tmp_path, [{"text": text} for text in texts], tokenizer)
    expected = [
        token for text in texts for token in (*tokenizer.encode(text), tokenizer.eos_token_id)
    ]
    assert read_tokens(tmp_path / "tokens").tolist() == expected
    assert counts == Counter(records=4, documents=4, tokens=len(expected))


def test_a_tokenizer_that_is_learned_from_pieces_is_that_of_whole_documents(tmp_path, monkeypatch):
    monkeypatch.setattr(seams, "_PIECE_CHARACTERS", 20)
    texts = tokenising.learnable_texts(opened(write_lines(tmp_path / "a.jsonl", [{"text": PROSE}])))
    learned = language.tokenizer(None, texts), language.tokenizer(None, [PROSE.strip()])
    assert learned[0].get_vocab() == learned[1].get_vocab()


def test_the_answers_of_a_long_conversation_are_marked_across_its_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(seams, "_PIECE_CHARACTERS", 100)
    tokenizer, answer = chatting.tokenizer(), f"{PROSE[:900].strip()}   "
    tokenise(tmp_path, [{"messages": turns(PROSE[:700], answer)}], tokenizer, seq_len=10**4)
    tokens = Conversations(tmp_path / "tokens")[0]
    assert tokenizer.decode(tokens[tokens & SCORED > 0] & ~SCORED) == f"{answer}<|end|>"


def test_what_is_cut_or_dropped_is_counted_and_said(tmp_path):
    tokenizer = chatting.tokenizer()
    chats = [turns("\x1b[2J", "~~"), turns("~", "~" * 40), turns("~" * 40, "~~~~"), turns("~")]
    dataset, counts = tokenise(tmp_path, [{"messages": each} for each in chats], tokenizer, 32)
    prompt = len(tokenizer.apply_chat_template(turns("~"), add_generation_prompt=True)["input_ids"])
    kept, lost = 3 + 32 - prompt, 41 - (32 - prompt) + 5
    tokens = len(tokenizer.apply_chat_template(chats[0])["input_ids"]) + 32
    assert summary.amounts(dataset, counts, 32) == [
        f"2 conversations of {tokens} tokens in all, of which {kept} are scored.",
        "At --seq-len 32, 1 conversation cut short, and 1 dropped as no answer begins in time. "
        f"That loses {lost} scored tokens ({lost / (kept + lost):.1%}).",
        "1 conversation dropped for having no answer.",
    ]
    assert summary.example(dataset, tmp_path / "tokens", tokenizer)[1:] == [
        "  | <|start|>user",
        "  | \\x1b[2J<|end|>",
        "  | <|start|>assistant",
        "  | [[~~<|end|>]]",
    ]


def test_an_error_on_another_core_is_raised_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenising, "_BATCH_CHARACTERS", 1)
    template = "{{ raise_exception('Too long') if messages[2] }}" + chatting.CHATML
    rows = [{"messages": each} for each in (turns(*"ab"), turns(*"ab"), turns(*"abcd"))]
    with pytest.raises(ShardweaveError, match=r"line 3: .*Too long"):
        tokenise(tmp_path, rows, chatting.tokenizer(template))


def test_the_order_depends_on_no_rank_count_and_repeats_nothing_within_an_epoch(tmp_path):
    np.arange(4 * 35, dtype="<u4").tofile(tmp_path / "tokens")
    data = Sequences(tmp_path / "tokens", None, length=4, batch=5, seed=1)
    epoch = [data.for_step(step, WHOLE).own for step in range(1, 7)]
    assert torch.equal(
        torch.cat([data.for_step(2, (index, 3)).own for index in range(3)]), epoch[1]
    )
    held_out = [batch.own for batch in data.held_out(WHOLE)]
    assert torch.cat(epoch + held_out).flatten().sort().values.tolist() == list(range(140))
    assert not torch.equal(data.for_step(7, WHOLE).own, epoch[0])


def held_out_loss(model, data):
    pairs = [(language.loss(model, batch.own), batch.scored) for batch in data.held_out(WHOLE)]
    assert all(weight == scored for (_, weight), scored in pairs)
    return sum(total.item() for (total, _), _ in pairs) / sum(scored for _, scored in pairs)


def test_text_to_evaluate_on_is_scored_to_its_last_token(tmp_path):
    model, tokens = randomised(llama()), torch.arange(30)
    tokens.numpy().astype("<u4").tofile(tmp_path / "tokens")
    data = Sequences(tmp_path / "tokens", tmp_path / "tokens", length=4, batch=3, seed=0)
    totals = [
        model(row[None], labels=row[None]).loss.item() * (len(row) - 1) for row in tokens.split(4)
    ]
    assert held_out_loss(model, data) == pytest.approx(sum(totals) / 22, rel=1e-6)
    assert data.steps_per_epoch == 7 / 3


@given(st.lists(st.integers(1, 10), max_size=40))
def test_no_row_overflows_and_none_is_begun_needlessly(lengths):
    filled = Counter()
    for length, row in zip(lengths, packing.best_fit(lengths, 10), strict=True):
        fitting = [each for each in filled.values() if each + length <= 10]
        assert filled[row] == max(fitting, default=0)
        filled[row] += length


def test_the_packing_stays_as_stored_runs_know_it():
    assert packing.best_fit([6, 6, 7, 4, 3, 2, 9, 1, 2], 10) == [0, 1, 2, 1, 2, 0, 3, 3, 0]


def test_an_epoch_has_each_conversation_once_on_any_number_of_ranks(tmp_path):
    tokenise(tmp_path, [{"messages": each} for each in conversations(45)], chatting.tokenizer())
    collator = packing.Collator(128, batch=5, has_positions=True)
    data = packing.PackedRows(tmp_path / "tokens", None, collator, seed=3, is_packed=True)
    stored, steps = Conversations(tmp_path / "tokens"), data.steps_per_epoch
    expected = [int(t & ~SCORED) for index in range(43) for t in stored[index] if t & SCORED]
    epochs = [
        torch.cat(
            [
                data.for_step(step, (rank, ranks)).own["targets"]
                for step in span
                for rank in range(ranks)
            ]
        )
        for ranks, span in (
            (1, range(1, steps + 1)),
            (3, range(1, steps + 1)),
            (1, range(steps + 1, 2 * steps + 1)),
        )
    ]
    assert data.rows % 5 and data.rows < 30
    assert torch.equal(epochs[0], epochs[1]) and not torch.equal(epochs[0], epochs[2])
    for targets in epochs:
        assert sorted(targets[targets != IGNORED].tolist()) == sorted(expected)


SIZES = {"vocab_size": 400, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
GROUPED = {"intermediate_size": 16, "num_key_value_heads": 1}
# Whether a model keeps apart the conversations of one row, and what its configuration needs.
MODELS = {
    "llama": (True, GROUPED),
    "gpt2": (True, {}),
    "mistral": (True, GROUPED | {"sliding_window": 16}),
    "mixtral": (True, GROUPED | {"output_router_logits": True}),
    "lfm2": (False, GROUPED | {"layer_types": ["conv", "full_attention"]}),
    "roberta": (False, {"intermediate_size": 16, "is_decoder": True}),
    "bloom": (False, {}),
    "mamba": (False, {}),
}


@pytest.mark.exhaustive_unless(name=[name for name in MODELS if name != "mamba"])
@pytest.mark.parametrize("name", MODELS)
def test_the_loss_is_that_of_each_conversation_alone(tmp_path, name):
    torch.manual_seed(0)
    keeps_apart, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(name, **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    tokenizer, chats = chatting.tokenizer(), conversations(9)
    tokenise(tmp_path, [{"messages": each} for each in chats], tokenizer, 192)
    collator = packing.Collator(192, 2, architectures.may_pack(model))

    def evaluate(rows):
        total, weight = language.loss(model, collator(rows, WHOLE).own)
        return (total / weight).item()

    is_packed = packing.keeps_apart(evaluate, collator, 400, is_fp32=True)
    assert is_packed == keeps_apart
    data = packing.PackedRows(tmp_path / "tokens", tmp_path / "tokens", collator, 0, is_packed)
    found = held_out_loss(randomised(model), data)
    model.config.output_router_logits = False
    assert found == pytest.approx(plain_loss(model, tokenizer, chats), rel=1e-6)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("ignored", ["by the mask", "altogether"])
def test_a_model_that_ignores_the_positions_is_found_out_with_new_weights(name, ignored):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES, **MODELS[name][1])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    collator = packing.Collator(1024, 1, has_positions=True)

    def evaluate(rows):
        batch = collator(rows, WHOLE).own
        if ignored == "altogether":
            del batch["position_ids"]
        total, weight = language.loss(model, batch | {"attention_mask": torch.ones(1, 1024)})
        return (total / weight).item()

    assert not packing.keeps_apart(evaluate, collator, 400, is_fp32=False)
