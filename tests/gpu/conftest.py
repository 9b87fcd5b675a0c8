"""These run on GPUs with `--nccl`, and otherwise on the strict stand-in."""

import pytest
import ranks
import torch


@pytest.fixture(autouse=True)
def _device(request, monkeypatch):
    on_gpus = request.config.getoption("--nccl")
    if on_gpus and not (torch.cuda.is_available() and torch.distributed.is_nccl_available()):
        pytest.exit("NCCL was never used: this torch sees no GPU.", returncode=1)
    monkeypatch.setattr(ranks, "backend", "nccl" if on_gpus else "strict")
