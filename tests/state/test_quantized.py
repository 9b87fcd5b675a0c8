"""Adapters train over frozen bases that are quantised, or that carry attributes of their own."""

import copy

import pytest
import torch
from models import features, mean_square
from ranks import on_ranks
from reference import Twins, close, own_slice, stepper, whole
from torch import nn
from torchao import quantization

import shardweave as sw

WIDTH = 64


class Codes(nn.Parameter):
    def values_of(self):
        return self.data.float() * self.scale


class Adapted(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.base = kind, nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH))
        if kind == "int8":
            quantization.quantize_(self.base, quantization.Int8WeightOnlyConfig())
        elif kind == "nf4":
            self.base.weight = nn.Parameter(quantization.to_nf4(self.base.weight, 16, 4), False)
        else:
            self.base.weight = Codes((self.base.weight * 300).to(torch.int8), requires_grad=False)
            self.base.weight.scale = torch.tensor(1 / 300)

    def forward(self, x):
        if self.kind == "attributes":
            return x + (x @ self.base.weight.values_of().T).tanh() + self.adapter(x)
        return x + nn.functional.linear(x, self.base.weight).tanh() + self.adapter(x)


def build(kind, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(Adapted(kind), Adapted(kind))


@pytest.mark.parametrize("kind", ["int8", "nf4", "attributes"])
@pytest.mark.parametrize(
    ("mode", "pipeline"), [("shard", 1), ("parallelize", 1), ("parallelize", 2)]
)
@on_ranks(2)
def test_adapters_train_over_a_sharded_base(kind, mode, pipeline, tmp_path):
    model, reference, batch = build(kind), build(kind), features(4, width=WIDTH)
    mesh = sw.init(pipeline=pipeline, device="cpu")
    step = stepper(mode, model, mean_square, own_slice(batch, mesh), mesh)
    step(own_slice(batch, mesh))
    mean_square(reference, batch).backward()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            close(whole(parameter.grad), reference.get_parameter(name).grad, name)
        else:  # A byte for each value at most, besides the scales.
            assert parameter.to_local().nbytes < 1.4 * WIDTH**2 * pipeline / 2
    plain = build(kind, seed=1)
    plain.load_state_dict(sw.full_state_dict(model))
    close(plain(batch), reference(batch))
    sw.save(tmp_path, model)
    for restore in (
        lambda m: sw.load(tmp_path, m),
        lambda m: m.load_state_dict(plain.state_dict()),
    ):
        other = sw.shard(build(kind, seed=2), sw.init(device="cpu"))
        restore(other)
        close(copy.deepcopy(other)(batch), reference(batch))


@on_ranks(2)
def test_a_quantised_weight_reads_unsharded_outside_forward():
    twins = Twins("shard", build("int8"), mean_square, features(4, width=WIDTH))
    close(*(model[0].base.weight.dequantize() for model in twins.both()))
    close(*(nn.functional.linear(twins.batch, model[0].base.weight) for model in twins.both()))


@on_ranks(1)
def test_a_trainable_quantised_weight_is_refused():
    with pytest.raises(sw.ShardweaveError, match=r"0\.base\.weight is a NF4Tensor"):
        sw.shard(build("nf4").requires_grad_(True), sw.init(device="cpu"))
