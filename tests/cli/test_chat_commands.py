"""Fine-tuning on conversations with the command, as a user would."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
from commands import SHARDWEAVE, execute, metrics
from peft import AutoPeftModelForCausalLM
from pretrained import llama
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from cli import chatting
from cli.chatting import CHATML, conversations, plain_loss, write_lines

TRAINED, HELD_OUT = conversations(30), conversations(11, seed=1)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A base model with no chat template, and a file of settings that gives it one."""
    folder = tmp_path_factory.mktemp("chat <b>")
    torch.manual_seed(0)
    sizes = {"vocab_size": 400, "num_hidden_layers": 4, "initializer_range": 0.2}
    model = llama(**sizes, tie_word_embeddings=True, eos_token_id=0)
    model.save_pretrained(folder / "base")
    chatting.tokenizer(template=None).save_pretrained(folder / "base")
    (folder / "chatml.jinja").write_text(CHATML)
    for name, chats in (("train", TRAINED), ("test", HELD_OUT)):
        write_lines(folder / f"{name}.jsonl", [{"id": "row", "messages": each} for each in chats])
    paths = {
        "model": "base",
        "data": "train.jsonl",
        "eval-data": "test.jsonl",
        "chat-template": "chatml.jinja",
    }
    settings = {key: str(folder / name) for key, name in paths.items()}
    settings |= {"seq-len": 160, "global-batch": 4, "compile": False, "lr": 0.01}
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
    (folder / "job.toml").write_text("".join(lines))

    def train(output, *flags, **options):
        words = "train", "--config", folder / "job.toml", "--output", output, *flags
        return execute(*SHARDWEAVE, *words, **options)

    return SimpleNamespace(train=train, model=model.eval(), folder=folder)


def loss_of(folder, kind=AutoModelForCausalLM):
    return plain_loss(kind.from_pretrained(folder), AutoTokenizer.from_pretrained(folder), HELD_OUT)


def test_a_step_on_all_the_data_is_that_of_plain_transformers(job, tmp_path):
    """Most rows are padding, and so are whole micro-batches."""
    output = job.train(tmp_path, "--epochs", 1, "--global-batch", 32, "--microbatches", 4)
    assert "read as messages, from the column 'messages'" in output and "are packed into" in output
    assert f"[[{TRAINED[0][1]['content']}<|end|>]]" in output
    (row,), tokenizer = metrics(tmp_path), chatting.tokenizer()
    assert row["loss"] == pytest.approx(plain_loss(job.model, tokenizer, TRAINED), rel=1e-6)
    assert row["initial_held_out_loss"] == pytest.approx(
        plain_loss(job.model, tokenizer, HELD_OUT), rel=1e-6
    )
    assert row["held_out_loss"] == pytest.approx(loss_of(tmp_path / "model"), rel=1e-6)
    stops = AutoModelForCausalLM.from_pretrained(tmp_path / "model").generation_config.eos_token_id
    assert tokenizer.convert_ids_to_tokens(stops) == ["<eos>", "<|end|>"]


def test_lora_in_a_pipeline_gives_adapters_a_merged_model_and_reports(job, tmp_path):
    folder = tmp_path / "run <i>"
    flags = "--lora-rank", 4, "--pipeline", 2, "--epochs", 3, "--tensorboard", "--peak-tflops", 1
    job.train(folder, *flags, "--eval-every", 4)
    rows = metrics(folder)
    first, last = rows[0]["initial_held_out_loss"], rows[-1]["held_out_loss"]
    assert first == pytest.approx(plain_loss(job.model, chatting.tokenizer(), HELD_OUT), rel=1e-6)
    assert last < first and rows[-1]["epoch"] == 3
    assert loss_of(folder / "merged") == pytest.approx(last, rel=1e-5)
    assert loss_of(folder / "model", AutoPeftModelForCausalLM) == pytest.approx(last, rel=1e-5)

    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    for name in ("loss", "model_flops_utilisation"):
        logged = {each.step: each.value for each in board.Scalars(name)}
        assert logged == pytest.approx({row["step"]: row[name] for row in rows})
    assert board.Scalars("held_out_loss")[0].step == 0
    page = (folder / "curves.html").read_text()
    assert (
        f"{last:.4f} at step {len(rows)}" in page and "run &lt;i&gt;" in page and "<b>" not in page
    )
    assert len(
        re.search(r'aria-label="training">\s*<polyline points="(.*?)"', page)[1].split()
    ) == len(rows)


def test_after_divergence_the_advice_works(job, tmp_path):
    flags = "--ranks", 1, "--warmup", 0, "--save-every", 1
    job.train(tmp_path, *flags, "--steps", 2)
    output = job.train(tmp_path, *flags, "--steps", 30, "--from-step", 2, "--lr", 1e4, status=1)
    assert "an --lr below 10000, and it goes on from the checkpoint of step 2." in output
    before = metrics(tmp_path)
    output = job.train(tmp_path, *flags, "--steps", 4, "--lr", 0.001)
    assert "Resuming after step 2." in output
    after = metrics(tmp_path)
    assert after[:2] == before[:2] and after[2]["loss"] == before[2]["loss"]
    assert after[3]["learning_rate"] == pytest.approx(0.0001) and after[3]["loss"] < 7
    assert (tmp_path / "abandoned-1/model").is_dir() and metrics(tmp_path / "abandoned-2") == before


def test_no_model_is_written_if_the_last_update_has_ruined_it(job, tmp_path):
    output = job.train(tmp_path, "--ranks", 1, "--steps", 1, "--lr", 1e300, status=1)
    assert "not finite after the last step" in output and "goes on from the start" in output
    assert not (tmp_path / "model").exists()
