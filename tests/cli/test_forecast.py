"""`shardweave plan`: its shortcuts change no forecast, and it keeps to what is pinned."""

import json
from dataclasses import asdict, replace

import models
import pytest

from shardweave.cli import language
from shardweave.cli.forecast import forecast
from shardweave.cli.imagining import ImaginedModel
from shardweave.errors import UsageError
from shardweave.plan import ranking, search
from shardweave.plan.cluster import Cluster
from shardweave.plan.depth import Repetition
from shardweave.plan.layout import Layout
from shardweave.plan.layouts import Candidate, Job, Shape, candidates

CLUSTER = Cluster.read("h100")
DEVICE = CLUSTER.device(True, 8)
JOB = Job(8, 16, 32, 2**30)


def imagined(family, layers, **options):
    return ImaginedModel(family(layers)[0].config, JOB, DEVICE, bf16=True, **options)


@pytest.mark.exhaustive_unless(family=models.decoder)
@pytest.mark.parametrize(
    ("family", "layout", "lora_rank"),
    [
        (models.decoder, Layout(pipeline=2, shard=2, tensor=2), 2),
        (models.deepseek, Layout(shard=2, context=2, expert=2), 0),
        (models.gpt_oss, Layout(pipeline=2, shard=4, expert=2), 0),
    ],
)
def test_repeated_layers_give_the_forecast_of_the_whole_model(family, layout, lora_rank):
    short, whole = (imagined(family, 8, lora_rank=lora_rank) for _ in range(2))
    assert short.repetition.left_out
    whole.repetition = Repetition()
    found = []
    for model in (short, whole):
        workload, depth = model.workload(layout, 2)
        request = search.Request(4, "1f1b", levels=JOB.levels, effort=0)
        plan = search.closest(depth.whole(workload), CLUSTER.machine(layout, DEVICE), request)
        structure, prediction = plan.workload.structure, plan.prediction
        names = [each.name for each in (*structure.groups, *sorted(structure.collectives))]
        found.append((structure.dependencies, names, prediction.seconds, prediction.peak_bytes))
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ("a" * 9, (2, 1, 4)),
        ("aaabbbbbbb", (4, 1, 3)),
        ("ab" * 6, (2, 2, 3)),
        ("abcdefg", (0, 1, 0)),
    ],
)
def test_the_layers_that_repeat(kinds, expected):
    assert Repetition.of(kinds) == Repetition(*expected)


def test_many_microbatches_are_extrapolated_closely():
    layout, model = Layout(pipeline=2, shard=4), imagined(models.decoder, 8)
    machine, (short, depth) = CLUSTER.machine(layout, DEVICE), model.workload(layout, 1)
    request = search.Request(4, "zbv", levels=JOB.levels, effort=0)
    quick = ranking._forecast(short, depth, machine, request, 40)
    exact = search.with_microbatches(quick.plan, 40).prediction
    assert quick.step_seconds == pytest.approx(exact.step_seconds, rel=0.03)


def test_every_axis_is_searched_unless_it_is_pinned():
    job, shape = Job(64, 64, 2**16, 2**36), Shape(layers=8, heads=8, experts=4)
    found = candidates(job, shape, 8)
    assert all(any(getattr(each.layout, axis) > 1 for each in found) for axis in vars(Layout()))
    pins = {
        "pipeline": 2,
        "replicate": 1,
        "tensor": 1,
        "context": 8,
        "expert": 2,
        "microbatches": 3,
    }
    layout = Layout(pipeline=2, shard=4, context=8, expert=2)
    assert candidates(replace(job, pins=pins), shape, 8) == [Candidate(layout, 6, 3)]


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"tensor": 3}, "Use a multiple of 3 devices"),
        ({"expert": 8}, "4 experts. Use --expert=1, 2 or 4"),
        ({"pipeline": 8}, "exceeds the model's 6 layers"),
        ({"microbatches": 17}, "Raise --global-batch, or use fewer micro-batches"),
    ],
)
def test_pins_that_cannot_work_are_refused(pins, message):
    with pytest.raises(UsageError, match=message):
        candidates(replace(JOB, pins=pins), Shape(layers=6, heads=8, experts=4), 8)


def test_links_leave_the_node_where_their_ranks_do():
    links = CLUSTER.machine(Layout(pipeline=2, shard=8, tensor=4, expert=2), DEVICE).links
    media = {axis: links[axis].medium for axis in ("tensor", "expert", "storage", "pipeline")}
    assert media == {
        "tensor": "node",
        "expert": "node",
        "storage": "network",
        "pipeline": "network",
    }
    assert links["storage"].bandwidth == 2 * links["pipeline"].bandwidth  # Two cards for a ring.


def test_context_ranks_take_up_devices_that_the_batch_cannot():
    found = candidates(Job(7, 3, 2048, 2**36), Shape(layers=6, heads=8, experts=1), 8)
    assert {each.layout for each in found} == {Layout(context=7)}


def test_attention_dropout_stores_no_scores():
    def costs(dropout):
        config = models.decoder(2, attention_dropout=dropout)[0].config
        model = ImaginedModel(config, JOB, DEVICE, bf16=True)
        assert model.has_attention_dropout == bool(dropout)
        workload, _ = model.workload(Layout(shard=8), 2)
        return [(cost.seconds, cost.peak_bytes) for cost in workload.costs["cheap"].values()]

    assert costs(0.1) == costs(0.0)


def test_it_says_why_a_real_run_would_differ(tmp_path):
    config = models.decoder(2, attention_dropout=0.1, max_position_embeddings=16)[0].config
    config.save_pretrained(tmp_path)
    job = Job(2, 1, 32, 2**40, {"tensor": 2})
    options = {"bf16": True, "lora_rank": 0, "as_json": True}
    remarks = json.loads(forecast(str(tmp_path), CLUSTER, job, html=None, **options))["remarks"]
    causes = "16 positions", "more than a device's 74.5 GiB", "has dropout"
    assert all(cause in remark for cause, remark in zip(causes, remarks, strict=True))
    with pytest.raises(UsageError, match="is a folder"):
        forecast(str(tmp_path), CLUSTER, job, html=tmp_path, **options)


def test_every_fault_of_a_cluster_file_is_named_with_its_unit(tmp_path):
    wrong = {"memory": "24GB", "bf16_flops": 165, "node_devices": 2.0, "node_latency": 5}
    values = asdict(CLUSTER) | wrong
    del values["network_bandwidth"]
    file = tmp_path / "own.toml"
    file.write_text("".join(f"{key} = {value!r}\n" for key, value in values.items()))
    with pytest.raises(UsageError) as caught:
        Cluster.read(str(file))
    assert str(caught.value).replace(f"{file}: ", "").splitlines() == [
        "memory is '24GB'. Give bytes, such as 80e9.",
        "bf16_flops is 165. Give operations a second, such as 990e12.",
        "node_devices is 2.0. Give a whole number above 0, such as 8.",
        "node_latency is 5. Give seconds, such as 5e-6.",
        "network_bandwidth is missing. Give bytes a second, such as 50e9.",
    ]


@pytest.mark.parametrize(
    ("text", "cause"), [('\ufeff{"model_type": "llama"}', "BOM"), ('{"a": 1,\n}', "line [12]")]
)
def test_a_configuration_that_is_not_json_names_the_cause(text, cause, tmp_path):
    (tmp_path / "config.json").write_text(text, encoding="utf-8")
    with pytest.raises(UsageError, match=cause):
        language.configuration(str(tmp_path))
