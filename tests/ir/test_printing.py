"""A dumped graph speaks of the user's modules and lines."""

import inspect
import re

import pytest
import torch.distributed as dist
from models import Block, Stack, features, mean_square
from ranks import on_ranks
from reference import Twins

from shardweave import passes
from shardweave.errors import UsageError


def dumped_into(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDWEAVE_DUMP", str(folder))
        return Twins("parallelize", Stack(2), mean_square, features(4))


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


@on_ranks(2)
def test_a_folder_that_one_rank_cannot_write_is_an_error_on_all(tmp_path):
    if dist.get_rank():
        (tmp_path / "rank-1").write_text("A file where its folder should be.")
    with pytest.raises(UsageError, match=r"Cannot write .*rank-1.*Set SHARDWEAVE_DUMP"):
        dumped_into(tmp_path)
