"""One real architecture for each reason that Python reads values. `make bench-sweep` has them all."""

import architectures
import pytest
from architectures.comparison import Verdict, judge
from ranks import on_ranks


@pytest.mark.exhaustive_unless(name=["llava", "wav2vec2", "jetmoe"])
@pytest.mark.parametrize(
    ("name", "layout", "verdict"),
    [
        ("llava", "sharded", Verdict.EXACT),  # An assertion, and a rank with no image.
        ("wav2vec2", "pipelined", Verdict.EXACT),  # A range check on labels.
        ("llama-dynamic-rope", "pipelined", Verdict.EAGER_MODULES),  # The batch decides a branch.
        ("switch-transformers", "pipelined", Verdict.EAGER_MODULES),  # A loop over experts.
        ("jetmoe", "sharded", Verdict.EAGER_MODULES),  # The same, with a cache as an argument.
    ],
)
@on_ranks(2)
def test_an_architecture_is_captured_and_exact(name, layout, verdict):
    outcome = judge(architectures.CASES[name], layout)
    assert outcome.verdict is verdict, outcome
