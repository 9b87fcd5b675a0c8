"""A dumped graph speaks of the user's modules and lines."""

import inspect
import re

import pytest
import torch.distributed as dist
from models import Block, Stack, features, mean_square
from ranks import on_ranks
from reference import Twins
from torch.utils.checkpoint import checkpoint

from shardweave import passes
from shardweave.errors import UsageError


def dumped_into(folder, model=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDWEAVE_DUMP", str(folder))
        return Twins("parallelize", model or Stack(2), mean_square, features(4))


@on_ranks(2)
def test_each_rank_dumps_the_graph_after_every_pass_and_then_the_plan(tmp_path):
    twins = dumped_into(tmp_path)
    twins.check()
    own = tmp_path / f"rank-{dist.get_rank()}"
    names = [path.stem.partition("-")[2] for path in sorted((own / "graph-1").iterdir())]
    assert names == ["capture", *(rewrite.__name__ for rewrite in passes.PASSES)]
    assert (own / "plan-1/01-program.txt").read_text() == f"{twins.step.plan.program}\n"


@on_ranks(1)
def test_forward_and_backward_operators_name_their_module_and_line(tmp_path):
    dumped_into(tmp_path)
    text = (tmp_path / "rank-0/graph-1/00-capture.txt").read_text()
    source, first = inspect.getsourcelines(Block.forward)
    line = first + next(index for index, code in enumerate(source) if "self.norm(" in code)
    for operator in ("native_layer_norm", "native_layer_norm_backward"):
        places = re.findall(rf"= {operator}\(.*  # (.*)", text)
        assert sorted(places) == [f"layers.{index}.norm, models.py:{line}" for index in (0, 1)]


class Checkpointed(Stack):
    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return x


@on_ranks(1)
def test_operators_that_checkpointing_runs_again_name_their_own_module(tmp_path):
    dumped_into(tmp_path, Checkpointed(2))
    text = (tmp_path / "rank-0/graph-1/00-capture.txt").read_text()
    modules = re.findall(r"= native_layer_norm\(.*  # (.*),", text)
    assert modules == [f"layers.{index}.norm" for index in (0, 1, 1, 0)]


@on_ranks(1)
def test_an_earlier_dump_is_replaced_and_other_files_stay(tmp_path):
    folder = tmp_path / "rank-0/graph-1"
    folder.mkdir(parents=True)
    stale, notes = folder / "12-removed_pass.txt", folder / "notes.txt"
    stale.touch()
    notes.touch()
    dumped_into(tmp_path)
    assert not stale.exists()
    assert notes.exists()


@on_ranks(2)
def test_a_folder_that_one_rank_cannot_write_is_an_error_on_all(tmp_path):
    if dist.get_rank():
        (tmp_path / "rank-1").write_text("A file where its folder should be.")
    with pytest.raises(UsageError, match=r"Cannot write .*rank-1.*Set SHARDWEAVE_DUMP"):
        dumped_into(tmp_path)
