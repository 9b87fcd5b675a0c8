"""Plans that the first release saved are still followed. tests/data/README.md describes them."""

import copy
import json
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from models import VOCABULARY, Language, Stack, next_token, tokens
from ranks import on_ranks
from reference import own_slice

import shardweave as sw
from plan.choices import choices_by_name

RELEASED = Path(__file__).parents[1] / "data" / "plan-format-1"
LARGE_VOCABULARY = 2**17 + 1  # A table of just over 4 MiB, whose rows the release looked up.


class Scaled(Language):
    """Computes round its lookup. The release gave the work before it a segment of its own."""

    def forward(self, ids):
        return self.head(Stack.forward(self, self.embed(ids.clamp(min=2)) * 0.5))


class Case(NamedTuple):
    depth: int
    vocabulary: int = VOCABULARY
    model_class: type = Language
    pipeline: int = 1
    microbatches: int = 1


CASES = {
    "recomputed": Case(depth=4),
    "zbv": Case(depth=5, pipeline=2, microbatches=4),
    "lookup": Case(depth=3, vocabulary=LARGE_VOCABULARY),
    "lookup-inside": Case(depth=3, vocabulary=LARGE_VOCABULARY, model_class=Scaled),
}


def three_losses(model, step):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []
    for _ in range(3):
        losses.append(step().item())
        optimizer.step()
        optimizer.zero_grad()
    return losses


@pytest.mark.parametrize("name", CASES)
@on_ranks(2)
def test_a_released_plan_is_followed_and_gives_the_released_losses(name):
    case, path = CASES[name], RELEASED / f"{name}.json"
    mesh = sw.init(pipeline=case.pipeline, device="cpu")
    torch.manual_seed(0)
    model = case.model_class(case.depth, vocabulary=case.vocabulary)
    reference = copy.deepcopy(model)
    batch = tokens(8, length=4, vocabulary=case.vocabulary)
    own = own_slice(batch, mesh)
    step = sw.parallelize(
        model, next_token, own, mesh, microbatches=case.microbatches, compile=False, plan=path
    )
    saved = choices_by_name(path.read_text())
    assert len(saved["stages"]) == case.depth
    assert choices_by_name(step.plan.to_json()) == saved

    def step_in_one_process():
        loss = next_token(reference, batch)
        loss.backward()
        return loss

    losses = three_losses(model, lambda: step(own))
    released = json.loads((RELEASED / "losses.json").read_text())[name]
    assert losses == pytest.approx(released, rel=1e-5)
    assert losses == pytest.approx(three_losses(reference, step_in_one_process), rel=1e-5)
