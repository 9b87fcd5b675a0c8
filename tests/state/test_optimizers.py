"""Optimizers and scalers that look at all parameters together."""

import io

import pytest
import torch
from models import Stack, features, mean_square
from prodigyopt import Prodigy
from ranks import on_ranks, rank
from reference import Twins, close, own_slice, sgd

import shardweave as sw


def pipelined(loss_fn=mean_square):
    return Twins("parallelize", Stack(2), loss_fn, features(4), sw.init(pipeline=2, device="cpu"))


@on_ranks(3)
def test_prodigy_finds_one_step_size_and_resumes(tmp_path):
    twins = Twins("shard", Stack(1), mean_square, features(6))
    ours, theirs = (Prodigy(model.parameters(), d0=1e-3) for model in twins.both())
    for step in range(6):
        twins.check(rtol=1e-3, atol=1e-5)
        ours.step()
        theirs.step()
        if step == 2:
            sw.save(tmp_path, twins.model, ours)
            ours = Prodigy(twins.model.parameters(), d0=1e-3)
            sw.load(tmp_path, twins.model, ours)
    assert theirs.param_groups[0]["d"] > 2e-3
    assert ours.param_groups[0]["d"] == pytest.approx(theirs.param_groups[0]["d"], rel=1e-4)


@on_ranks(2)
def test_a_pipeline_refuses_sums_over_its_stages():
    twins = pipelined()
    twins.check()
    parameters = list(twins.model.parameters())
    with pytest.raises(sw.ShardweaveError, match=r"Call shardweave\.clip_grad_norm_"):
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
    with pytest.raises(sw.ShardweaveError, match="AveragedModel of the unsharded model"):
        unsharded = torch.nn.ParameterList(torch.zeros(p.shape) for p in parameters)
        torch.optim.swa_utils.AveragedModel(unsharded).update_parameters(twins.model)
    with pytest.raises(sw.ShardweaveError, match="would mix"):
        torch.distributed.all_reduce(parameters[0].grad)
    with pytest.warns(sw.ShardweaveWarning, match="only its own stages"):
        torch.save(twins.model.state_dict(), io.BytesIO())
    for optimizer in (Prodigy(parameters), torch.optim.LBFGS(parameters)):
        with pytest.raises(
            sw.ShardweaveError, match=f"{type(optimizer).__name__} takes its step size"
        ):
            optimizer.step(lambda: 0.0)
    torch.optim.Adafactor(parameters).step()  # It reads numbers too, but of one tensor at a time.


@pytest.mark.usefixtures("both_backends")
@on_ranks(2)
def test_an_overflow_in_one_stage_skips_the_step_in_all():
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    scaler.scale(torch.zeros(()))
    twins = pipelined(lambda model, x: scaler.scale(mean_square(model, x)))
    optimizer = sgd(twins.model.parameters())
    twins.step(twins.batch)
    if (last := dict(twins.model.named_parameters()).get("layers.1.down.bias")) is not None:
        last.grad[0] = torch.inf
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0
    twins.check_state()


@on_ranks(2)
def test_a_step_that_raises_leaves_no_mode_behind():
    twins = Twins("shard", Stack(1), mean_square, features(4))
    with pytest.raises(ZeroDivisionError):
        torch.optim.Adafactor(twins.model.parameters()).step(lambda: 1 / 0)
    assert not torch.overrides._get_current_function_mode_stack()


@on_ranks(2)
def test_state_that_was_pickled_unsharded_is_sharded_again():
    twins = Twins("shard", Stack(1), mean_square, features(4))
    ours, theirs = (torch.optim.AdamW(model.parameters(), fused=True) for model in twins.both())
    for _ in range(2):
        twins.check()
        ours.step()
        theirs.step()
        assert ours.state[twins.model.layers[0].down.weight]["exp_avg"].to_local().shape == (4, 17)
        file = io.BytesIO()
        torch.save(ours.state_dict(), file)
        ours.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    twins.check_state()


@on_ranks(2)
def test_lbfgs_on_shards():
    twins = Twins("shard", Stack(1), mean_square, features(4))
    own = own_slice(twins.batch, twins.mesh)
    for model, batch in zip(twins.both(), (own, twins.batch)):
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)

        def closure(model=model, batch=batch):
            model.zero_grad()
            mean_square(model, batch).backward()
            return mean_square(model, twins.batch).detach()

        optimizer.step(closure)
    close(sw.full_state_dict(twins.model), dict(twins.reference.state_dict()), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("is_averaged", [False, True])
@on_ranks(2)
def test_a_parameter_beside_the_model_warns_unless_it_is_averaged(is_averaged):
    model, temperature = (
        sw.shard(Stack(1), sw.init(device="cpu")),
        torch.ones((), requires_grad=True),
    )
    (mean_square(model, features(2, rank())) * temperature).backward()
    optimizer = sgd([*model.parameters(), temperature])
    if is_averaged:
        torch.distributed.all_reduce(temperature.grad)
        optimizer.step()
    else:
        with pytest.warns(sw.ShardweaveWarning, match="in no sharded model"):
            optimizer.step()
    assert temperature < 1
