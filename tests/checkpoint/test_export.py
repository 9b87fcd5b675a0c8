"""`export` writes what `save_pretrained` would, and merges adapters as PEFT does."""

import copy
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from pretrained import KINDS, gpt2, llama, mixtral, on_meta, randomised, tensors_in, vit
from ranks import on_ranks, rank
from reference import close, stepper
from safetensors.torch import save_file
from typer.testing import CliRunner

import shardweave as sw
from shardweave.cache import digest
from shardweave.checkpoint.exporting import export
from shardweave.cli import language
from shardweave.cli.commands import app

EXACT = {"rtol": 0, "atol": 0}
RELEASED = Path(__file__).parents[1] / "data" / "run-format-1" / "run"


def command(*words):
    result = CliRunner().invoke(app, ["export", *map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def as_first_released(checkpoint):
    """Take out what the manifest has gained since."""
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    del manifest["content"]["description"]
    manifest["digest"] = digest(manifest["content"])
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_conversion_is_undone(kind, tmp_path):
    model = randomised(KINDS[kind]())
    model.save_pretrained(tmp_path / "expected")
    expected = tensors_in(tmp_path / "expected")
    sw.save(tmp_path / "checkpoint", model)
    export(tmp_path / "checkpoint", tmp_path / "new", 3000)
    close(tensors_in(tmp_path / "new"), expected, **EXACT)
    assert max(file.stat().st_size for file in tmp_path.glob("new/*.safetensors")) < 6000
    close(type(model).from_pretrained(tmp_path / "new").state_dict(), model.state_dict(), **EXACT)
    for file in tmp_path.glob("expected/*config.json"):
        assert json.loads((tmp_path / "new" / file.name).read_text()) == json.loads(
            file.read_text()
        )
    as_first_released(tmp_path / "checkpoint")
    export(tmp_path / "checkpoint", tmp_path / "old", 10**6)
    close(tensors_in(tmp_path / "old"), expected, **EXACT)


@on_ranks(2)
def test_a_streamed_model_returns_to_the_layout_of_its_files_with_their_tokenizer(tmp_path):
    origin, mesh = tmp_path / "origin", sw.init(device="cpu")
    if rank() == 0:
        shutil.copytree(RELEASED / "tokenizer", origin)
        model = randomised(mixtral())
        model.config.save_pretrained(origin)
        save_file(model.state_dict(), origin / "model.safetensors")  # With the experts fused.
        transformers.GenerationConfig(eos_token_id=[2, 7]).save_pretrained(origin)
    torch.distributed.barrier()
    sw.save(tmp_path / "checkpoint", sw.shard(on_meta(mixtral), mesh, weights=origin))
    if rank() == 0:
        command(tmp_path / "checkpoint", tmp_path / "model")
        close(tensors_in(tmp_path / "model"), tensors_in(origin), **EXACT)
        generation = transformers.GenerationConfig.from_pretrained(tmp_path / "model")
        assert generation.eos_token_id == [2, 7]
        assert (tmp_path / "model/tokenizer.json").exists()


def test_a_tokenizer_comes_from_the_flag_or_the_run_and_its_absence_is_told(tmp_path):
    sw.save(tmp_path / "checkpoint", llama())
    assert "pass --tokenizer" in command(tmp_path / "checkpoint", tmp_path / "without")
    command(tmp_path / "checkpoint", tmp_path / "named", "--tokenizer", RELEASED / "tokenizer")
    command(RELEASED, tmp_path / "released")
    expected = transformers.AutoTokenizer.from_pretrained(RELEASED / "tokenizer").get_vocab()
    for name in ("named", "released"):
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / name).get_vocab() == expected
    with pytest.raises(sw.ShardweaveError, match="has no usable tokenizer"):
        command(tmp_path / "checkpoint", tmp_path / "wrong", "--tokenizer", tmp_path / "without")
    assert not (tmp_path / "wrong").exists()


def tied_llama():
    return llama(tie_word_embeddings=True)


MERGES = {
    "scales": (
        llama,
        {
            "target_modules": ["q_proj", "v_proj", "up_proj", "embed_tokens"],
            "use_rslora": True,
            "rank_pattern": {"v_proj": 3},
            "alpha_pattern": {"up_proj": 5},
        },
    ),
    "Conv1D": (gpt2, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "DoRA": (gpt2, {"target_modules": ["c_fc"], "fan_in_fan_out": True, "use_dora": True}),
    "convolution": (vit, {"target_modules": ["projection", "q_proj"], "lora_bias": True}),
    "copy of a tied head": (
        tied_llama,
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    ),
    "experts": (
        mixtral,
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ),
}


def adapted(build, options):
    return randomised(peft.get_peft_model(build(), peft.LoraConfig(r=2, lora_alpha=3, **options)))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("case", MERGES)
def test_merging_equals_pefts(case, tmp_path):
    model = adapted(*MERGES[case])
    sw.save(tmp_path / "checkpoint", model)
    command(tmp_path / "checkpoint", tmp_path / "model", "--merge-lora")
    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path / "expected")
    close(tensors_in(tmp_path / "model"), tensors_in(tmp_path / "expected"))
    reopened = type(merged).from_pretrained(tmp_path / "model")
    close(reopened.state_dict(), merged.state_dict())
    assert reopened.config.architectures == [type(merged).__name__]
    ties = [getattr(each.config, "tie_word_embeddings", None) for each in (reopened, merged)]
    assert ties[0] == ties[1]


@on_ranks(2)
def test_adapters_of_all_pipeline_stages_are_merged(tmp_path):
    model = adapted(lambda: llama(num_hidden_layers=2), {"target_modules": ["q_proj"]})
    merged, ids = copy.deepcopy(model).merge_and_unload(), torch.arange(16).view(2, 8)
    mesh = sw.init(pipeline=2, device="cpu")
    stepper("parallelize", model, language.loss, ids, mesh, microbatches=2, schedule="1f1b")
    sw.save(tmp_path / "checkpoint", model)
    if rank() == 0:
        export(tmp_path / "checkpoint", tmp_path / "model", 10**6, merge_lora=True)
        close(tensors_in(tmp_path / "model"), merged.state_dict())


def test_the_adapters_of_an_earlier_releases_run_are_merged(tmp_path):
    model = randomised(language.with_adapters(gpt2(), None, 2))
    sw.save(checkpoint := tmp_path / "run/checkpoints/step-0000001", model)
    as_first_released(checkpoint)
    with pytest.raises(sw.ShardweaveError, match="does not record the scales"):
        command(checkpoint, tmp_path / "model", "--merge-lora")
    (tmp_path / "run/run.json").write_text(json.dumps({"lora_rank": 2}))
    command(tmp_path / "run", tmp_path / "model", "--merge-lora")
    reopened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    close(reopened.state_dict(), model.merge_and_unload().state_dict())


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (peft.LoraConfig(target_modules=["lm_head"]), r"embed_tokens\.weight is tied to lm_head"),
        (peft.LoraConfig(target_modules=["embed_tokens"], ensure_weight_tying=True), "is tied to"),
        (peft.LoraConfig(target_modules=["embed_tokens"], use_dora=True), "DoraEmbeddingVariant"),
        (peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[1]), "TrainableTok"),
        (peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[]), "of the type IA3"),
        (None, "holds no LoRA adapters"),
    ],
)
def test_what_cannot_be_merged_rightly_is_refused_by_name(config, cause, tmp_path):
    model = peft.get_peft_model(tied_llama(), config) if config else tied_llama()
    sw.save(tmp_path / "checkpoint", model)
    with pytest.raises(sw.ShardweaveError, match=cause):
        export(tmp_path / "checkpoint", tmp_path / "model", 10**6, merge_lora=True)
    assert not (tmp_path / "model").exists()


def test_adapters_are_not_merged_unasked(tmp_path):
    sw.save(tmp_path / "checkpoint", adapted(llama, {"target_modules": ["q_proj"]}))
    with pytest.raises(sw.ShardweaveError, match="Pass --merge-lora"):
        export(tmp_path / "checkpoint", tmp_path / "model", 10**6)
