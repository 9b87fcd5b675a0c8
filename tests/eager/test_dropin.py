"""What only `shard` offers, and the loading that both ways share."""

import gc
import weakref

import models
import pytest
import torch
from models import Language, Stack, features, mean_square, next_token, tokens
from ranks import on_ranks, rank, run
from reference import MODES, Twins, close, own_slice, sgd, stepper, whole
from safetensors.torch import save_model
from torch import fx, nn
from torch.distributed.device_mesh import init_device_mesh

import shardweave as sw
from shardweave.mesh.parallel_mesh import ParallelMesh


@on_ranks(2)
def test_the_model_looks_unchanged_and_one_rank_may_print_it():
    twins = Twins("shard", Language(), next_token, tokens(4))
    assert isinstance(twins.model.layers[0].up, nn.Linear)
    assert list(twins.model.state_dict()) == list(twins.reference.state_dict())
    assert rank() or repr(twins.model) == repr(twins.reference)
    assert torch.equal(twins.model.head.weight, twins.reference.head.weight)
    twins.check()


@pytest.mark.parametrize("reshard", [True, False])
@on_ranks(2)
def test_weights_are_really_freed_and_prefetched(reshard):
    model, storages, started = Stack(4), [], []
    mesh = sw.init(device="cpu")
    sw.shard(model, mesh, reshard_after_forward=reshard)
    labels = ParallelMesh.of(mesh).storage.labels
    mean_square(model, features(2)).backward()

    def note(module, args, output):
        storages.append(weakref.ref(module.weight.untyped_storage()))
        started.append(labels[-1])

    model.layers[0].down.register_forward_hook(note)
    loss = mean_square(model, features(2))
    gc.collect()
    assert (storages[0]() is None) == reshard
    assert started[0].startswith("gather layers.2")
    loss.backward()
    assert storages[0]() is None


@on_ranks(2)
def test_accumulation_without_communication():
    twins = Twins("shard", Stack(2), mean_square, features(4))
    labels = ParallelMesh.of(twins.mesh).storage.labels
    labels.clear()
    with sw.no_sync(twins.model):
        twins.step(own_slice(twins.batch, twins.mesh))
    assert not any(label.startswith("reduce") for label in labels)
    mean_square(twins.model.layers[0], own_slice(twins.batch, twins.mesh)).backward()
    (
        mean_square(twins.reference, twins.batch)
        + mean_square(twins.reference.layers[0], twins.batch)
    ).backward()
    twins.check_gradients()


@on_ranks(2)
def test_autograd_grad_and_recurrent_layers():
    twins = Twins(
        "shard", nn.LSTM(8, 4), lambda model, x: model(x[None])[0].square().mean(), features(4)
    )
    twins.train(sgd)
    (ours,), (theirs,) = (
        torch.autograd.grad(twins.loss_fn(model, twins.batch), model.get_parameter("weight_ih_l0"))
        for model in twins.both()
    )
    close(whole(ours), theirs)


@pytest.mark.parametrize("names", [None, ("dp_replicate", "dp_shard")])
@pytest.mark.parametrize("mode", MODES)
@on_ranks(4)
def test_a_mesh_of_ones_own(mode, names):
    sw.init(device="cpu")
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
    Twins(mode, Stack(2), mean_square, features(8), mesh).check()


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = Stack(2)

    def forward(self, x):
        return self.dense(x.tanh()) + self.dense.layers[0].norm.weight


@on_ranks(2)
def test_a_sharded_module_is_an_fx_leaf():
    twins = Twins("shard", Stack(1), mean_square, features(4))
    torch.manual_seed(1)
    outer = Outer()
    torch.manual_seed(1)
    twins.reference = Outer()
    sw.shard(outer.dense, twins.mesh)
    communicator = ParallelMesh.of(twins.mesh).storage
    before = communicator.started
    twins.model = fx.symbolic_trace(outer)
    assert communicator.started == before
    assert [node.target for node in twins.model.graph.find_nodes(op="call_module")] == ["dense"]
    assert sw.is_leaf(outer.dense) and not sw.is_leaf(outer)
    twins.step = lambda batch: mean_square(twins.model, batch).backward()
    twins.train(sgd)


def initial_weights(family, pipeline):
    with torch.device("meta"):
        model, loss_fn, batch_of = family()
    mesh = sw.init(pipeline=pipeline, device="cpu")
    stepper("parallelize" if pipeline > 1 else "shard", model, loss_fn, batch_of(2), mesh)(
        batch_of(2)
    )
    assert not any(buffer.is_meta for buffer in model.buffers())
    return {name: tensor.tolist() for name, tensor in sw.full_state_dict(model).items()}


@pytest.mark.parametrize("family", [models.plain, models.decoder])
def test_one_seed_gives_one_meta_model_in_every_layout(family):
    layouts = [(1, 1), (2, 1), (4, 1), (2, 2)]
    first, *others = (
        state for n, p in layouts for state in run(n, initial_weights, family=family, pipeline=p)
    )
    assert all(state == first for state in others)
    assert (
        len(
            {
                str(value)
                for name, value in first.items()
                if name.endswith(("up.weight", "up_proj.weight"))
            }
        )
        > 2
    )


@pytest.mark.parametrize("mode", MODES)
@on_ranks(2)
def test_a_buffer_that_nothing_rebuilds_is_named(mode):
    with torch.device("meta"):
        model = Stack(1)
        model.layers[0].register_buffer("rotary", torch.arange(4.0), persistent=False)
    with pytest.raises(sw.ShardweaveError, match=r"Nothing initialises layers\.0\.rotary"):
        stepper(mode, model, mean_square, features(2), sw.init(device="cpu"))
    assert type(model) is Stack


@pytest.mark.exhaustive_unless(mode="shard")
@pytest.mark.exhaustive_unless(pipeline=3)
@pytest.mark.parametrize(
    ("mode", "pipeline"), [("shard", 1), ("parallelize", 1), ("parallelize", 3)]
)
@on_ranks(3)
def test_safetensors_stream_into_shards(mode, pipeline, tmp_path):
    reference, loss_fn, batch_of = models.decoder()
    folder, mesh = tmp_path / str(rank()), sw.init(pipeline=pipeline, device="cpu")
    folder.mkdir()
    save_model(reference, folder / "model.safetensors")
    twins = Twins(mode, reference, loss_fn, batch_of(6), mesh)
    with torch.device("meta"):
        twins.model, larger = models.decoder()[0], models.decoder(4)[0]
    with pytest.raises(sw.ShardweaveError, match=r"no weights for model\.layers\.3"):
        stepper(mode, larger, loss_fn, batch_of(2), mesh, weights=folder)
    twins.step = stepper(mode, twins.model, loss_fn, batch_of(2), mesh, weights=folder)
    twins.check()  # Which also shows that the rotary buffer was rebuilt.
