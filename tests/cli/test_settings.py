"""Flags, the file of settings, and going back to an earlier step."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import LlamaConfig, Phi3Config
from typer.testing import CliRunner

from cli.chatting import tokenizer, write_lines
from shardweave import ShardweaveError
from shardweave.cli import launcher, rewinding
from shardweave.cli.commands import app
from shardweave.cli.preparation import prepare
from shardweave.cli.reporting import Reporter
from shardweave.cli.runs import Run
from shardweave.plan.layout import Layout

CHECKPOINT = Path(__file__).parents[1] / "data" / "checkpoint-format-1"


@pytest.fixture
def parse(monkeypatch, tmp_path):
    def parsed(toml, *flags):
        found = []
        monkeypatch.setattr(launcher, "launch", lambda settings: found.append(settings) or 0)
        (tmp_path / "a.toml").write_text(toml, encoding="utf-8-sig")
        words = ["train", *flags, "--config", str(tmp_path / "a.toml")]
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return found[0]

    return parsed


def test_tensor_ranks_are_taken_from_those_that_would_shard(parse):
    settings = parse('tensor = 2\ndevice = "cpu"', "--pipeline", "2")
    assert settings.fewest_ranks == 4
    assert settings.layout(12) == Layout(pipeline=2, shard=3, tensor=2)
    with pytest.raises(ShardweaveError, match=r"--tensor 2 .* multiple of 4"):
        settings.layout(6)


def test_flags_override_the_file_even_with_their_default_value(parse):
    toml = 'seq-len = 64\nglobal_batch = 4\nlr = 1\nbf16 = true\nmerge = false\noutput = "a"\nsteps = 9'
    found = parse(toml, "--global-batch", "8", "--no-bf16")
    assert (found.seq_len, found.global_batch, found.lr, found.output) == (64, 8, 1.0, "a")
    assert (found.bf16, found.merge, found.step_count(30)) == (False, False, 9)
    assert parse(toml, "--epochs", "0.1").step_count(30) == 3
    assert parse("epochs = 2.5").step_count(3) == 8
    assert parse("epochs = 2", "--steps", "5").step_count(30) == 5


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("stepz = 1", "a.toml: there is no setting 'stepz'. Did you mean 'steps'"),
        ("steps = 2.5", "a.toml: steps is wrong"),
        ("steps = true", "a.toml: steps is wrong"),
        ("steps = 0", "a.toml: steps is wrong"),
        ("data = ['a', 'b']", "a.toml: data cannot be"),
        ("seq_len = 4\nseq-len = 8", "sets seq_len twice"),
        ("steps = ", "a.toml is not TOML"),
        ("steps = 1\nepochs = 1", "Pass one of them"),
        ("epochs = nan", "--epochs must be"),
    ],
)
def test_a_faulty_file_is_refused(parse, toml, message):
    with pytest.raises(ShardweaveError, match=message):
        parse(toml)


@pytest.fixture
def diverged(tmp_path):
    """Its loss blows up at step 5, and is not finite from step 7."""
    run = Run(tmp_path / "run")
    for step in (2, 4, 6):
        shutil.copytree(CHECKPOINT, run.checkpoint(step))
    run.description.write_text(json.dumps({"lr": 1.0, "warmup": None, "clip": 1.0}))
    for step, loss in enumerate([5, 4, 3, 3, 900, 800, None, None], start=1):
        run.log({"step": step, "loss": loss, "skipped": loss is None}, durably=False)
    return run


def test_a_new_rate_goes_on_from_before_the_blow_up_once_and_loses_nothing(parse, diverged):
    settings, signature, logged = parse("lr = 0.1"), diverged.signature(), diverged.logged()
    assert rewinding.target(diverged, replace(settings, lr=1.0)) is None
    assert rewinding.target(diverged, settings) == 2
    abandoned = Run(rewinding.rewind(diverged, 2, settings))
    assert [step for step, _ in diverged.checkpoints()] == [2]
    assert [step for step, _ in abandoned.checkpoints()] == [6, 4] and abandoned.logged() == logged
    assert diverged.signature() == signature and diverged.identity()["lr"] == 0.1
    for again in (settings, replace(settings, from_step=2)):
        assert rewinding.target(diverged, again) is None


@pytest.mark.parametrize(
    ("ending", "warning"),
    [
        ({"skipped": True}, "may have diverged"),
        ({"held_out_loss": 6}, "rose from 5.0000 to 6.0000"),
    ],
)
def test_a_run_that_ends_badly_says_so(diverged, ending, warning):
    diverged.rewind_metrics(0)
    reporter = Reporter(diverged, steps=2, tensorboard=False)
    first = {"step": 1, "skipped": False, "initial_held_out_loss": 5, "held_out_loss": 4}
    reporter.log(first, is_saved=False)
    assert "--lr" not in reporter.verdict()
    reporter.log({"step": 2, "skipped": False} | ending, is_saved=False)
    assert warning in reporter.verdict()


def test_a_run_does_not_go_back_to_a_damaged_checkpoint(parse, diverged):
    next(diverged.checkpoint(2).rglob("*.bin")).write_bytes(b"")
    assert rewinding.target(diverged, parse("lr = 0.1")) == 0
    with pytest.raises(ShardweaveError, match=r"is damaged.*another --from-step"):
        rewinding.target(diverged, parse("from-step = 2"))


def test_other_held_out_data_makes_another_run(parse, tmp_path):
    trained = write_lines(tmp_path / "a.jsonl", [{"prompt": "Hello", "completion": "Hi"}])
    held_out = write_lines(tmp_path / "b.jsonl", [{"prompt": "Hello", "completion": "Good day"}])
    settings = parse(
        "", *map(str, ("--data", trained, "--eval-data", held_out, "--output", tmp_path / "run"))
    )
    for _ in range(2):
        prepare(settings, ranks=1).close()
    write_lines(held_out, [{"prompt": "Hello", "completion": "Good night"}])
    with pytest.raises(ShardweaveError, match="with other --eval-data"):
        prepare(settings, ranks=1)


def test_a_sound_run_changes_its_rate_only_when_told_from_where(parse, diverged):
    diverged.rewind_metrics(4)
    settings = parse("lr = 0.1")
    assert rewinding.target(diverged, settings) is None
    with pytest.raises(
        ShardweaveError, match=r"--lr 1.0, not 0.1.*--from-step with one of: 6, 4, 2"
    ):
        diverged.refuse_if_other({"lr": 0.1})
    assert rewinding.target(diverged, replace(settings, from_step=4)) == 4
    with pytest.raises(ShardweaveError, match=r"no checkpoint of step 3.*: 0, 2, 4, 6"):
        rewinding.target(diverged, replace(settings, from_step=3))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data chat-*.jsonl --eval-data chat-2.jsonl", "chat-2.jsonl is in both"),
        ("--data chat-1.jsonl --eval-data text.jsonl", "and the other text"),
        ("--data text.jsonl --chat-template plain", "but the data is text"),
        ("--data chat-1.jsonl --split test", "for --data from the hub"),
        ("--data chat-1.jsonl --eval-split test", "--eval-split is for data from the hub"),
        ("--data chat-1.jsonl", "one conversation"),
        ("--data chat-*.jsonl --seq-len 2", "nothing to score. Raise --seq-len"),
        ("--data chat-*.jsonl --model base", "base has no chat template"),
        ("--data chat-*.jsonl --chat-template base", "nor a model with a chat template"),
        ("--data chat-*.jsonl --from-step 0", "holds no run"),
        ("--data text.jsonl --model small", "small has embeddings for only 5"),
        ("--data chat-*.jsonl --model small", "small has embeddings for only 5"),
        ("--data chat-*.jsonl --model long --seq-len 65", "Pass --seq-len 64"),
    ],
)
def test_flags_that_do_not_fit_the_data_leave_no_folder(
    parse, flags, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name in ("chat-1.jsonl", "chat-2.jsonl"):
        write_lines(tmp_path / name, [{"prompt": "Hello", "completion": "Hi"}])
    write_lines(tmp_path / "text.jsonl", [{"text": "Hello"}])
    LlamaConfig().save_pretrained("base")
    tokenizer(template=None).save_pretrained("base")
    factors = {"short_factor": [1] * 48, "long_factor": [2] * 48}
    Phi3Config(
        original_max_position_embeddings=64, rope_parameters={"rope_type": "longrope", **factors}
    ).save_pretrained("long")
    LlamaConfig(vocab_size=5).save_pretrained("small")
    for name in ("long", "small"):
        tokenizer().save_pretrained(name)
    with pytest.raises(ShardweaveError, match=message):
        prepare(parse("", *flags.split()), ranks=1)
    assert not (tmp_path / "runs").exists()
