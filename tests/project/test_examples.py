import re
import subprocess
import sys

import pytest
from commands import EXAMPLES, environment, example_learns, execute, metrics
from ranks import free_port


@pytest.mark.exhaustive_unless(name=["own_loop.py", "zbv_pipeline.py"])
@pytest.mark.parametrize(
    "name",
    [
        "own_loop.py",
        "tensor_parallel.py",
        "long_sequences.py",
        "mixture_of_experts.py",
        "zbv_pipeline.py",
        "compile_backend.py",
        "classifier.py",
        "dpo.py",
    ],
)
def test_example(name):
    assert example_learns(name)


@pytest.mark.exhaustive
def test_the_demo_answers_nine_in_ten_rightly(tmp_path):
    output = execute(sys.executable, EXAMPLES / "demo.py", tmp_path)
    assert int(re.search(r"(\d+) of 200 answers are right", output)[1]) >= 180
    # Which few answers are wrong depends on how the processor rounds. The marks must be true.
    spellings = {
        "441,001": "four hundred forty-one thousand one",
        "42,450": "forty-two thousand four hundred fifty",
        "536,110": "five hundred thirty-six thousand one hundred ten",
    }
    for number, spelling in spellings.items():
        mark, answer = re.search(rf"Spell {number} +(\w+) +(.*)", output).groups()
        assert mark == ("right" if answer == spelling else "wrong")
    assert len(output.splitlines()) < 30


@pytest.mark.exhaustive
def test_lora(tmp_path):
    assert example_learns("lora.py", tmp_path)
    assert (tmp_path / "adapter_model.safetensors").exists()


@pytest.mark.exhaustive_unless(name=["hf_trainer.py", "lightning_module.py"])
@pytest.mark.parametrize(
    ("name", "ranks", "saved"),
    [
        ("hf_trainer.py", 2, "model.safetensors"),
        ("trl_sft.py", 2, "adapter_model.safetensors"),
        ("accelerate_loop.py", 2, "model.safetensors"),
        ("lightning_module.py", 0, "*.ckpt"),  # Lightning starts the ranks.
    ],
)
def test_framework(name, ranks, saved, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # Or TRL would report to the hub.
    assert example_learns(name, tmp_path, ranks=ranks)
    assert list(tmp_path.rglob(saved))


def test_two_hosts_under_torchrun(tmp_path):
    rest = [f"127.0.0.1:{free_port()}", tmp_path, "--steps", "4", "--no-compile", "--seq-len", "32"]
    hosts = [
        subprocess.Popen([EXAMPLES / "two_hosts.sh", number, *rest], env=environment())
        for number in "01"
    ]
    try:
        assert [host.wait(300) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.terminate()
    assert [row["step"] for row in metrics(tmp_path)] == [1, 2, 3, 4]
