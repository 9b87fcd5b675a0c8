"""Pipelines that break other trainers."""

import functools
import re
from collections import Counter

import internals
import models
import pytest
import ranks
import torch
from models import Language, Stack, features, mean_square, next_token, tokens
from ranks import on_ranks, rank
from reference import Twins, close, own_slice, sgd, whole
from torch import nn

import shardweave as sw
from shardweave import _torch
from shardweave.comm.communicator import Communicator
from shardweave.comm.watchdog import watchdog
from shardweave.devices import allocator
from shardweave.passes.accumulation import ProductTerm
from shardweave.plan.schedules.catalog import NAMES

pytestmark = pytest.mark.usefixtures("both_backends")


def piped(model, loss_fn, batch, stages=None, **options):
    mesh = sw.init(pipeline=stages or 2, device="cpu")
    return Twins("parallelize", model, loss_fn, batch, mesh, **{"schedule": "zbv", **options})


def products(twins):
    """How many matrix products each kind of region holds."""
    counts = Counter()
    for part, region in internals.regions_of(twins.step).items():
        counts[part.kind] += sum(node.name in ("mm", "addmm") for node in region.nodes)
        counts[part.kind] += sum(isinstance(output, ProductTerm) for output in region.outputs)
    return counts


@on_ranks(2)
def test_compiled_zbv_really_defers_w():
    schedule = sw.schedules.build("zbv", ranks=2, microbatches=4)
    twins = piped(
        Stack(4), mean_square, features(8), microbatches=4, schedule=schedule, compile=True
    )
    twins.check(rtol=1e-4, atol=1e-5)
    assert internals.compilations(twins.step)
    # No product is done twice. Nothing waits for the first block, so all of its backward is W.
    assert products(twins) == {"F": 8, "B": 6, "W": 10}
    twins.step.record(twins.batch)
    ran = [span.op for span in twins.step.plan.measured[1] if span.op.code in "FBW"]
    at = {(op.operation.subject, op.microbatch): index for index, op in enumerate(ran)}
    gaps = [
        at[part._replace(kind="W"), microbatch] - index
        for (part, microbatch), index in at.items()
        if part.kind == "B"
    ]
    assert max(gaps) > 2


@pytest.mark.exhaustive_unless(both_backends="strict")
@on_ranks(2)
def test_zbv_recomputes_each_block_once():
    twins = piped(Stack(4), mean_square, features(8), microbatches=4, recompute="full")
    twins.check()
    # A block's second product is not needed again, except by the loss, which follows the last.
    assert products(twins) == {"F": 8, "B": 6 + 4 + 1, "W": 10}


class Reusing(Stack):
    def __init__(self):
        super().__init__(4)
        self.shared = nn.Linear(8, 8)

    def forward(self, x):
        early = self.layers[0](self.shared(self.shared(x)))
        x = self.layers[2](self.layers[1](early))
        return self.shared(self.layers[3](x) + early)


@pytest.mark.exhaustive_unless(both_backends="strict")
@pytest.mark.parametrize(("stages", "schedule"), [(4, "1f1b"), (2, "zbv"), (2, "interleaved")])
@on_ranks(4)
def test_reused_matrices_and_skip_connections(stages, schedule):
    points = ["layers.1", "layers.2", "layers.3"]
    twins = piped(
        Reusing(),
        mean_square,
        features(8),
        stages,
        microbatches=2,
        schedule=schedule,
        split_points=points,
    )
    twins.train(sgd, steps=2)
    if stages == 4:
        assert {(0, 1), (0, 3)} <= {message[1:] for message in twins.step.plan.program.messages}
        assert {
            name.split(".")[1] for name, _ in twins.model.named_parameters() if "layers" in name
        } == {str(rank())}


@pytest.mark.parametrize(("stages", "schedule"), [(4, "1f1b"), (2, "zbv"), (2, "interleaved")])
@on_ranks(4)
def test_a_step_finishes_even_if_every_transfer_stops_its_rank(stages, schedule):
    """As on a GPU, where a kernel's first launch waits for the transfers already posted."""
    post = Communicator.transfer

    def post_and_wait(*arguments):
        pending = post(*arguments)
        pending.wait()
        return pending

    twins = piped(Reusing(), mean_square, features(8), stages, microbatches=4, schedule=schedule)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Communicator, "transfer", post_and_wait)
        twins.check()


@pytest.mark.parametrize(("schedule", "owners"), [("1f1b", 2), ("zbv", 1)])
@on_ranks(4)
def test_tied_embeddings_and_clipping_on_two_stages_of_two_shards(schedule, owners, tmp_path):
    twins = piped(Language(4), next_token, tokens(8), 2, microbatches=2, schedule=schedule)
    assert max(map(len, twins.step.plan.program.owners)) == owners
    optimizer = twins.train(sgd, steps=2)
    norm = sw.clip_grad_norm_(twins.model, 0.1)
    assert type(norm) is torch.Tensor
    close(norm, nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.1))
    twins.check_gradients()
    sw.save(tmp_path, twins.model, optimizer)
    plain = Language(4)
    sw.load(tmp_path, plain)
    close(plain.state_dict(), twins.reference.state_dict())


@on_ranks(2)
def test_one_batch_in_several_calls():
    twins = piped(Language(4), next_token, tokens(8), microbatches=8)
    next_token(twins.reference, twins.batch).backward()
    for calls in (1, 2, 4):
        twins.model.zero_grad()
        for part in twins.batch.chunk(calls):
            twins.step(part)
        for parameter in twins.model.parameters():
            parameter.grad /= calls
        twins.check_gradients()


@pytest.mark.exhaustive_unless(both_backends="strict")
@on_ranks(2)
def test_changing_lengths_a_short_last_batch_and_evaluation():
    twins = piped(Language(4), next_token, tokens(8), microbatches=4)
    for lengths in ([5, 9, 3, 12], [12, 4, 2, 7]):
        parts = [tokens(2, length, length) for length in lengths]
        for model in twins.both():
            model.zero_grad()
        twins.step(microbatches=parts)
        sum(next_token(twins.reference, part) / 4 for part in parts).backward()
        twins.check_gradients()
    for rows in (7, 3):
        twins.check(tokens(rows))
    close(twins.step.evaluate(tokens(8)), next_token(twins.reference, tokens(8)).detach())
    twins.check_gradients()


class Note:
    def __init__(self, scale):
        self.scale = scale


class Masked(Stack):
    def forward(self, x, mask, positions, note, nothing):
        for layer in self.layers:
            x = layer(x.masked_fill(mask, 0) + positions * note.scale)
        return x if nothing is None else x * 2


@pytest.mark.exhaustive_unless(both_backends="strict")
@on_ranks(2)
def test_every_stage_gets_the_odd_things_in_its_micro_batch():
    def batch(scale):
        positions = torch.arange(4)[:, None]
        return {
            "x": features(4),
            "mask": features(4, 1) > 1,
            "positions": positions,
            "note": Note(scale),
            "nothing": None,
        }

    twins = piped(
        Masked(4), lambda model, each: model(**each).square().mean(), batch(0.1), microbatches=4
    )
    twins.check()
    twins.check(batch(0.2))


@pytest.mark.exhaustive_unless(both_backends="strict", schedule=["1f1b", "zbv", "auto"])
@pytest.mark.parametrize("schedule", [*NAMES, "auto"])
@on_ranks(4)
def test_few_micro_batches_on_four_ranks(schedule):
    twins = piped(Stack(5), mean_square, features(5), 4, microbatches=5, schedule=schedule)
    for count in (5, 1, 2, 3):
        twins.check(features(count))
        assert twins.step.plan.program.microbatches == count


@pytest.mark.exhaustive_unless(both_backends="strict")
@on_ranks(2)
def test_a_schedule_in_pytorchs_csv_form(tmp_path):
    path = tmp_path / f"{rank()}.csv"
    path.write_text("0F0,0F1,,0I0,0I1,0W1,0W0\r\n,1F0,1B0,1F1,1B1\r\n", encoding="utf-8-sig")
    twins = piped(Stack(2), mean_square, features(4), microbatches=2, schedule=path)
    twins.check()
    assert [op.microbatch for op in twins.step.plan.program.ranks[0] if op.code == "W"] == [1, 0]


class Branching(Stack):
    def forward(self, x):
        return super().forward(x if self.layers[0](x).sum() > 0 else -x)


@on_ranks(2)
def test_refusals_leave_the_model_whole():
    model = Branching(2)
    with pytest.raises(sw.ShardweaveError, match=r"test_pipeline_cases.py:\d+ \(`return super"):
        piped(model, mean_square, features(4))
    assert type(model) is Branching and len(list(model.parameters())) == 12
    twins = piped(Stack(2), mean_square, features(4))
    with pytest.raises(sw.ShardweaveError, match=r"another batch.*data_rank"):
        twins.step(features(4, rank()))
    twins.check()


@pytest.mark.exhaustive_unless(both_backends="strict", tied=True)
@pytest.mark.exhaustive_unless(both_backends="gloo", tied=False)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("settings", "tables"),
    [({}, 0), ({"padding_idx": 3}, 0), ({"scale_grad_by_freq": True}, 1)],
)
@on_ranks(2)
def test_an_embeddings_gradient_is_added_by_rows(tied, settings, tables):
    torch.manual_seed(0)
    model = Language(4, tied=tied)
    vars(model.embed).update(settings)
    batch = tokens(8, vocabulary=6)  # Rows repeat, the padding's too.
    # Frequencies are counted within a micro-batch.
    twins = piped(model, next_token, batch, microbatches=1 if tables else 4)
    twins.check()
    regions = internals.regions_of(twins.step)
    operators = Counter(node.op for region in regions.values() for node in region.nodes)
    assert operators[torch.ops.aten.embedding_dense_backward.default] == tables


@pytest.mark.exhaustive_unless(both_backends="strict", stages=2)
@pytest.mark.exhaustive_unless(both_backends="gloo", stages=1)
@pytest.mark.parametrize("stages", [1, 2])
@on_ranks(2)
def test_budgets_are_honoured_or_refused_with_one_that_would_do(stages):
    def planned(budget):
        torch.manual_seed(0)
        options = {"memory_budget": budget, "microbatches": 2, "schedule": "1f1b"}
        return piped(Stack(6, width=32), mean_square, features(256, width=32), stages, **options)

    roomy = planned("1GiB").step.plan.prediction.peak_bytes
    with pytest.raises(sw.ShardweaveError, match=r"smallest that would do.*activations") as refusal:
        planned(1000)
    smallest = int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1])
    assert smallest < 0.9 * roomy
    for budget in (smallest, (smallest + roomy) // 2):
        twins = planned(budget)
        twins.check()
        twins.model.zero_grad()
        # Measured, since the planner refuses any plan whose predicted peak is over the budget.
        step = functools.partial(twins.step, own_slice(twins.batch, twins.mesh))
        stored = sum(_torch.local_tensor(each).nbytes for each in twins.model.parameters())
        optimizer_state = 2 * stored
        assert stored + optimizer_state + _torch.peak_cpu_bytes(step) <= budget


@pytest.mark.exhaustive_unless(both_backends="gloo")
@pytest.mark.exhaustive_unless(budget="1GiB", largest_kept=2**15)
@pytest.mark.parametrize(
    ("budget", "largest_kept", "expected"),
    [("1GiB", 2**15, ["F of head"]), ("1GiB", 2**25, ["the start"]), (None, 2**15, [])],
)
@on_ranks(2)
def test_a_budget_trims_the_heap_before_the_first_large_tensor(budget, largest_kept, expected):
    torch.manual_seed(0)
    model = Language(vocabulary=1000, tied=False)
    twins = piped(model, next_token, tokens(16), stages=1, schedule="1f1b", memory_budget=budget)
    moments = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(allocator, "LARGEST_KEPT", largest_kept)
        patch.setattr(allocator, "return_freed_pages", lambda: moments.append(watchdog.activity))
        twins.check()
    if ranks.backend == "strict":  # A GPU's allocator would stop the host.
        expected = []
    plan = twins.step.plan
    start = plan.describe(plan.program.ranks[0][0])
    assert ["the start" if at == start else at.split(" (")[0] for at in moments] == expected


@pytest.mark.exhaustive_unless(both_backends="strict")
@on_ranks(2)
def test_a_saved_plan_repeats_exactly():
    def planned(family=models.plain, **options):
        torch.manual_seed(0)
        model, loss_fn, batch_of = family()
        twins = piped(model, loss_fn, batch_of(8), microbatches=4, **options)
        twins.step(own_slice(twins.batch, twins.mesh))
        return twins.step.plan, [whole(parameter.grad) for parameter in model.parameters()]

    plan, gradients = planned(schedule="interleaved", recompute="full")
    again, repeated = planned(schedule="auto", plan=plan.to_json())
    assert (again.program, again.choices) == (plan.program, plan.choices)
    close(repeated, gradients, rtol=0, atol=0)
    with pytest.raises(sw.ShardweaveError, match="made for another"):
        planned(models.decoder, plan=plan.to_json())
    with pytest.raises(sw.ShardweaveError, match="damaged"):
        planned(plan="{}")
    with pytest.raises(sw.ShardweaveError, match="plan is a dict"):
        planned(plan=plan.decisions())


class Counted(Stack):
    def __init__(self):
        super().__init__(4)
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        x = super().forward(x + self.count.add_(1))
        return x + self.count.add_(1)


@pytest.mark.exhaustive_unless(both_backends="strict")
@on_ranks(2)
def test_a_buffer_that_two_stages_of_one_rank_update_is_refused():
    with pytest.raises(sw.ShardweaveError, match="The buffer count is updated in one stage"):
        piped(Counted(), mean_square, features(4), microbatches=2)


@on_ranks(2)
def test_models_take_turns_on_another_path_with_the_other_frozen():
    def loss_fn(model, x):
        made = model["first"](x)
        if model.is_firsts_turn:
            return mean_square(model["second"], made)
        return mean_square(model["second"], made.detach()) - mean_square(model["second"], x)

    model = nn.ModuleDict({"first": Stack(2), "second": Stack(2)})
    model.is_firsts_turn = True
    twins = piped(model, loss_fn, features(4), microbatches=2)
    for turn in (True, False):
        for each in twins.both():
            each.is_firsts_turn = turn
            each["first"].requires_grad_(turn)
            each["second"].requires_grad_(not turn)
        twins.check()


@pytest.mark.exhaustive_unless(both_backends="strict")
@on_ranks(2)
def test_gradients_left_in_grad_count_against_the_budget():
    def planned(budget):
        return piped(
            Stack(2, width=64), mean_square, features(2, width=64), 1, memory_budget=budget
        )

    with pytest.raises(sw.ShardweaveError) as refusal:
        planned(1000)
    twins = planned(int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1]))
    twins.check()
    with pytest.raises(sw.ShardweaveError, match=r"No plan fits.*zero_grad\(\) first"):
        twins.step(own_slice(twins.batch, twins.mesh))
    twins.check()
