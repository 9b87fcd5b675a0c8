"""`shard` on a torch_xla mesh of four CPU devices, beside one device and torch_xla's FSDPv2."""

import copy
import functools
import os

os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES="4", TPU_SKIP_MDS_QUERY="1")

import pytest
import torch
import torch_xla
from commands import example_learns
from models import Block, Language, next_token, tokens
from torch_xla import runtime
from torch_xla.distributed import spmd
from torch_xla.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

import shardweave as sw

runtime.use_spmd()
MESH = spmd.Mesh([0, 1, 2, 3], (4,), ("fsdp",))
POLICY = functools.partial(transformer_auto_wrap_policy, transformer_layer_cls={Block})
sharding_of = torch_xla._XLAC._get_xla_sharding_spec


def train(model, mesh=None, axes="fsdp"):
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.01), []
    for seed in range(3):
        ids = tokens(8, seed, vocabulary=32)
        if mesh:
            ids = ids.to("xla")
            spmd.mark_sharding(ids, mesh, (axes, None))
        optimizer.zero_grad()
        loss = next_token(model, ids)
        loss.backward()
        optimizer.step()
        torch_xla.sync()
        losses.append(loss.item())
    return losses, optimizer


def test_losses_equal_the_reference_and_fsdpv2_and_state_is_sharded():
    reference = Language(2, vocabulary=32, tied=False)
    ours = sw.shard(copy.deepcopy(reference), MESH, wrap=POLICY)
    theirs = SpmdFullyShardedDataParallel(
        copy.deepcopy(reference), mesh=MESH, auto_wrap_policy=POLICY
    )
    assert list(ours.state_dict()) == list(reference.state_dict())
    losses, optimizer = train(ours, MESH)
    assert losses == pytest.approx(train(reference)[0], rel=1e-5)
    assert losses == pytest.approx(train(theirs, MESH)[0], rel=1e-5)
    for tensor in (ours.head.weight, optimizer.state[ours.head.weight]["exp_avg"]):
        shards = spmd.XLAShardedTensor(tensor).local_shards
        assert [shard.data.shape for shard in shards] == [(8, 8)] * 4


def test_ties_an_extra_data_axis_and_the_backward_barrier():
    reference, mesh = Language(2, vocabulary=32), spmd.Mesh([0, 1, 2, 3], (2, 2), ("data", "fsdp"))
    ours = sw.shard(copy.deepcopy(reference), mesh, extra_data_axis="data")
    assert ours.head.weight is ours.embed.weight
    assert train(ours, mesh, ("data", "fsdp"))[0] == pytest.approx(train(reference)[0], rel=1e-5)
    seen = []
    ours.layers[1].register_forward_hook(lambda _, args, output: seen.append(sharding_of(output)))
    output = ours(tokens(8, vocabulary=32).to("xla"))
    assert "devices=[4,1,1]" in seen[0]
    output.sum().backward()
    assert "opt-barrier" in torch_xla._XLAC._get_xla_tensors_hlo([ours.embed.weight.grad])


class Nested(torch.nn.Linear):
    def forward(self, x):
        return {"both": [super().forward(x), None], "total": x.sum()}


def test_outputs_may_be_any_tree_or_be_left_to_the_user():
    x, seen = torch.ones(4, 4).to("xla"), []
    assert "devices=[4,1]" in sharding_of(sw.shard(Nested(4, 4), MESH)(x)["both"][0])
    output = sw.shard(Nested(4, 4), MESH, shard_output=lambda *args: seen.append(args))(x)
    assert seen[0][0] is output and not sharding_of(output["both"][0])
    with pytest.raises(sw.ShardweaveError, match="Name one of them 'fsdp'"):
        sw.shard(Nested(4, 4), spmd.Mesh([0, 1, 2, 3], (4,), ("x",)))


def test_the_example():
    assert example_learns("xla.py", ranks=0)
