"""Loading, saving, merging and surgery on a model that is already sharded."""

import contextlib
import copy

import models
import pytest
import torch
from models import Stack, features, mean_square
from peft import LoraConfig, get_peft_model
from ranks import on_ranks, rank
from reference import MODES, Twins, close, sgd, stepper
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import parametrizations, prune

import shardweave as sw

both_ways = pytest.mark.parametrize("mode", MODES)
every_way = pytest.mark.parametrize(("mode", "pipeline"), [("shard", 1), ("parallelize", 2)])


def adapted(model):
    torch.manual_seed(1)
    return get_peft_model(
        model, LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    )


@every_way
@on_ranks(2)
def test_unsharded_tensors_load(mode, pipeline):
    twins = Twins(
        mode, Stack(2), mean_square, features(4), sw.init(pipeline=pipeline, device="cpu")
    )
    optimizers = [sgd(model.parameters()) for model in twins.both()]
    for assign in (False, True):
        state = Stack(2).state_dict()
        twins.reference.load_state_dict(state)  # First, because torch notes `assign` in `state`.
        twins.model.load_state_dict(state, assign=assign)
        twins.check()
        for optimizer in optimizers:
            optimizer.step()
        twins.check_state()


@every_way
@pytest.mark.parametrize("lora", [False, True])
@on_ranks(2)
def test_save_pretrained_writes_the_whole_model(mode, pipeline, lora, tmp_path):
    model, loss_fn, batch_of = models.decoder(2)
    model = adapted(model) if lora else model
    twins = Twins(mode, model, loss_fn, batch_of(4), sw.init(pipeline=pipeline, device="cpu"))
    model.save_pretrained(tmp_path / "ours")
    name = "adapter_model.safetensors" if lora else "model.safetensors"
    if not rank():
        twins.reference.save_pretrained(tmp_path / "theirs")
        close(load_file(tmp_path / "ours" / name), load_file(tmp_path / "theirs" / name))
    assert (tmp_path / "ours" / name).exists()


@both_ways
@on_ranks(2)
def test_lora_merges_keep_the_fine_tune(mode):
    model, loss_fn, batch_of = models.decoder(1)
    twins = Twins(mode, adapted(model), loss_fn, batch_of(4))
    twins.train(sgd, steps=1)
    for action in ("merge_adapter", "unmerge_adapter"):
        for each in twins.both():
            getattr(each, action)()
        twins.check_state()
    twins.model, twins.reference = (each.merge_and_unload() for each in twins.both())
    twins.check_state()
    close(*(loss_fn(each, twins.batch) for each in twins.both()))


def tie(model):
    model.layers[1].norm.weight = model.layers[0].norm.weight


def copy_a_weight(model):
    model.layers[1].up.weight = nn.Parameter(model.layers[0].up.weight.detach().clone())


def mask_a_weight(model):
    prune.l1_unstructured(model.layers[0].down, "weight", 0.5)


def reading_a_sharded_buffer(mode, does_read):
    if does_read and mode == "parallelize":
        return pytest.warns(sw.ShardweaveWarning, match="reads a sharded tensor.*runs eagerly")
    return contextlib.nullcontext()


SURGERY = [
    lambda model: setattr(model.layers[1], "down", nn.Linear(17, 8)),
    lambda model: setattr(model.layers[0].up, "weight", nn.Parameter(torch.randn(17, 8))),
    lambda model: model.layers.insert(1, models.Block()),
    lambda model: model.layers.pop(0),
    lambda model: setattr(model.layers[0].up, "bias", None),
    lambda model: setattr(model.layers[0], "dropout", nn.Tanh()),
    tie,
    copy_a_weight,
    mask_a_weight,
    lambda model: prune.remove(model.layers[0].down, "weight"),
    lambda model: parametrizations.weight_norm(model.layers[1].down),
    lambda model: model.register_buffer("seen", torch.ones(2)),
    lambda model: delattr(model, "seen"),
]


@both_ways
@on_ranks(2)
def test_parameters_gained_lost_and_replaced_are_adopted(mode):
    twins = Twins(mode, Stack(2), mean_square, features(4))
    for number, operate in enumerate(SURGERY):
        for model in twins.both():
            torch.manual_seed(number)
            operate(model)
        with reading_a_sharded_buffer(mode, operate is mask_a_weight):
            twins.train(sgd, steps=1, rtol=1e-4, atol=1e-5)  # Its optimizers predate the adoption.
        for parameter in twins.model.parameters():
            assert len(parameter.to_local()) < len(parameter), number


class Masked(Stack):
    def __init__(self):
        super().__init__(2)
        self.register_buffer("mask", torch.ones(17, 8))

    def forward(self, x):
        return super().forward(x) * (x @ self.mask.T).mean(-1, keepdim=True)


@both_ways
@pytest.mark.parametrize("is_split", [True, False])
@on_ranks(2)
def test_a_buffer_may_be_made_from_a_sharded_weight(mode, is_split, tmp_path):
    twins = Twins(mode, Masked(), mean_square, features(4))
    twins.check()
    for model in twins.both():
        weight = model.layers[0].up.weight.detach()
        made = weight.clone() if is_split else weight.cumsum(0)
        model.mask = made
        model.layers[1].register_buffer("average", made * 2)
    with reading_a_sharded_buffer(mode, is_split):
        twins.train(sgd, steps=2)
    alone = sw.full_state_dict(twins.model, rank0_only=True)
    close(alone, {} if rank() else dict(twins.reference.state_dict()))
    sw.save(tmp_path / "saved", twins.model)
    for buffer in twins.model.buffers():
        buffer.zero_()
    sw.load(tmp_path / "saved", twins.model)
    twins.check_state()


@both_ways
@pytest.mark.parametrize("tied", [False, True])
@on_ranks(2)
def test_resized_embeddings(mode, tied, tmp_path):
    model, loss_fn, batch_of = models.decoder(1, tie_word_embeddings=tied)
    twins = Twins(mode, model, loss_fn, batch_of(4))
    twins.check()
    for each in twins.both():
        torch.manual_seed(rank() * (each is model))
        each.resize_token_embeddings(41, mean_resizing=False)
    twins.batch = {key: ids + 4 for key, ids in twins.batch.items()}
    sw.save(tmp_path, model, twins.train(sgd, steps=1))
    plain = copy.deepcopy(twins.reference)
    sw.load(tmp_path, plain)
    close(plain.state_dict(), twins.reference.state_dict())


@on_ranks(2)
def test_adapters_added_after_sharding():
    model, loss_fn, batch_of = models.decoder(1)
    twins = Twins("shard", model, loss_fn, batch_of(4))
    twins.reference, wrapped = adapted(twins.reference), adapted(model)
    twins.model = wrapped
    twins.train(sgd, steps=2)


@on_ranks(2)
def test_a_pipeline_refuses_new_parameters_by_name():
    twins = Twins(
        "parallelize", Stack(2), mean_square, features(4), sw.init(pipeline=2, device="cpu")
    )
    twins.model.layers[1].down = nn.Linear(17, 8)
    with pytest.raises(sw.ShardweaveError, match=r"replaced layers\.1\.down\.weight"):
        twins.check()


@on_ranks(2)
def test_a_parameter_used_before_it_is_adopted_is_refused():
    model = sw.shard(Stack(1), sw.init(device="cpu"))
    model.stem = nn.Linear(8, 8)
    with pytest.raises(sw.ShardweaveError, match=r"stem\.weight was added"):
        model(model.stem(features(2)))


@on_ranks(2)
def test_functional_call_lends_tensors_and_changes_nothing():
    twins, other = Twins("shard", Stack(1), mean_square, features(4)), Stack(1)
    lent = dict(other.named_parameters())
    close(torch.func.functional_call(twins.model, lent, twins.batch), other(twins.batch))
    twins.train(sgd, steps=1)


@on_ranks(2)
def test_tensors_that_the_files_lack_are_named(tmp_path):
    model, file = Stack(2), tmp_path / f"{rank()}.safetensors"
    model.register_buffer("scale", torch.ones(3))
    save_file(Stack(1).state_dict(), file)
    with pytest.warns(sw.ShardweaveWarning, match=r"no weights for layers\.1\.norm\.weight.*scale"):
        sw.shard(model, sw.init(device="cpu"), weights=file)
    base, loss_fn, batch_of = models.decoder(1, tie_word_embeddings=False)
    save_file(base.state_dict(), file)
    stepper("shard", adapted(base), loss_fn, batch_of(2), sw.init(device="cpu"), weights=file)
