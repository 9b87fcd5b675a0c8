"""`make test-gpu` and `make bench-gpu`, where there is no GPU."""

import sys
from pathlib import Path

import pytest
from commands import execute

MAKE = "make", "-C", Path(__file__).parents[2], f"PYTHON={sys.executable}"


def test_the_gpu_tests_fail_if_nccl_is_never_used(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "NCCL was never used" in execute(*MAKE, "test-gpu", status=2)


@pytest.mark.exhaustive_unless(ranks=1)
@pytest.mark.parametrize(("ranks", "place"), [(1, "rank 0 of 8"), (2, "2 ranks")])
def test_the_benchmark_at_toy_size(ranks, place):
    checkpointing = "selective" if ranks == 1 else "none"
    flags = f"FLAGS=--toy --ranks {ranks} --checkpointing {checkpointing}"
    output = execute(*MAKE, "bench-gpu", flags)
    assert place in output and f"{checkpointing}: throughput over FSDP2" in output
