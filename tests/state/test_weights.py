"""`weights=` gives what `from_pretrained` gives, or says why it cannot."""

import json
import os
import sys
from unittest import mock

import huggingface_hub
import models
import peft
import pytest
import torch
import transformers
from pretrained import KINDS, clip, llama, mixtral, on_meta, randomised, tensors_in, vit
from ranks import on_ranks, rank
from reference import close, stepper
from safetensors.torch import save_file
from torch import nn
from transformers import conversion_mapping
from transformers.core_model_loading import Interleave, Transpose, WeightConverter

import shardweave as sw
from shardweave.state.weight_files import WeightFiles

EXACT = {"rtol": 0, "atol": 0}


def saved(model, tmp_path, **options):
    """Each rank has a folder of its own. transformers would let only the first write."""
    folder = tmp_path / f"{type(model).__name__}-{rank()}"
    with mock.patch.object(type(model), "should_save_on_this_rank", return_value=True, create=True):
        randomised(model).save_pretrained(folder, **options)
    return folder


def loaded(model, weights, **options):
    return sw.full_state_dict(sw.shard(model, sw.init(device="cpu"), weights=weights, **options))


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(3)
def test_each_kind_of_conversion_streams(kind, tmp_path):
    reference = KINDS[kind]()
    folder = saved(reference, tmp_path, max_shard_size=4000)
    assert (folder / "model.safetensors.index.json").exists()
    assert tensors_in(folder).keys() != reference.state_dict().keys()
    close(loaded(on_meta(KINDS[kind]), folder), reference.state_dict(), **EXACT)
    across = sw.wrap.policy("auto").on_largest_dim()
    halved = loaded(on_meta(KINDS[kind]).bfloat16(), folder, wrap=across)
    close(halved, reference.bfloat16().state_dict(), **EXACT)


@on_ranks(3)
def test_conversions_that_keep_the_name_apply_to_transformers_files_only(tmp_path):
    table = [
        WeightConverter("q_proj.weight", "q_proj.weight", [Interleave(0)]),  # No view of its input.
        WeightConverter("up_proj.weight", "up_proj.weight", [Transpose(0, 1)]),
    ]
    conversion_mapping.register_checkpoint_conversion_mapping("LlamaForCausalLM", table)
    try:
        reference = llama(intermediate_size=16)
        folder = saved(reference, tmp_path)
        state, name = reference.state_dict(), "model.layers.0.self_attn.q_proj.weight"
        assert not torch.equal(tensors_in(folder)[name], state[name])
        close(loaded(on_meta(llama, intermediate_size=16), folder), state, **EXACT)
        save_file(state, file := tmp_path / f"{rank()}.safetensors")
        close(loaded(on_meta(llama, intermediate_size=16), file), state, **EXACT)
    finally:
        conversion_mapping.register_checkpoint_conversion_mapping("LlamaForCausalLM", None, True)


@on_ranks(2)
def test_a_rank_reads_only_its_experts_and_its_stage(tmp_path):
    reference = mixtral(num_hidden_layers=2)
    folder, ids = saved(reference, tmp_path), torch.arange(16).view(2, 8)
    spying = mock.patch.object(WeightFiles, "mapped", autospec=True, side_effect=WeightFiles.mapped)
    with spying as spy:
        loaded(on_meta(mixtral, num_hidden_layers=2), folder)
        keys = [call.args[1] for call in spy.call_args_list]
        experts = {int(key.split(".")[5]) for key in keys if ".experts." in key}
        assert experts == [set(range(6)), set(range(6, 11))][rank()]
        spy.reset_mock()
        step = stepper(
            "parallelize",
            on_meta(mixtral, num_hidden_layers=2),
            models.own_loss,
            batch := {"input_ids": ids, "labels": ids},
            sw.init(pipeline=2, device="cpu"),
            weights=folder,
            schedule="1f1b",
            microbatches=2,
            split_points=["model.layers.1"],
        )
    keys = [call.args[1] for call in spy.call_args_list]
    assert {key.split(".")[2] for key in keys if ".layers." in key} == {str(rank())}
    close(step(batch), reference(**batch).loss.detach())


@on_ranks(2)
def test_base_models_and_models_with_a_head_take_each_others_files(tmp_path):
    reference = mixtral()
    base = on_meta(transformers.MixtralModel, reference.config)
    close(loaded(base, saved(reference, tmp_path)), reference.model.state_dict(), **EXACT)
    folder = saved(reference.model, tmp_path)
    with pytest.warns(sw.ShardweaveWarning, match=r"no weights for lm_head\.weight\. They"):
        state = loaded(on_meta(mixtral), folder)
    assert 0.01 < state.pop("lm_head.weight").std() < 0.03
    close(state, reference.model.state_dict(prefix="model."), **EXACT)
    # A head that the files should have is no new one.
    tensors = tensors_in(folder := saved(reference, tmp_path))
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(sw.ShardweaveError, match=r"no weights for lm_head\.weight"):
        loaded(on_meta(mixtral), folder)


@on_ranks(2)
def test_peft_models_get_their_base_and_their_copies_of_it(tmp_path):
    reference = mixtral()
    folder = saved(reference, tmp_path)
    config = peft.LoraConfig(
        r=2,
        target_modules=["q_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        modules_to_save=["lm_head"],
    )
    model = peft.get_peft_model(mixtral(), config).eval()
    loaded(model, folder)
    ids = torch.arange(8).view(1, 8)
    close(model(ids).logits, reference(ids).logits)
    dora = peft.get_peft_model(mixtral(), peft.LoraConfig(target_modules=["q_proj"], use_dora=True))
    with pytest.warns(sw.ShardweaveWarning, match="use_dora, PEFT has initialised its adapters"):
        loaded(dora, folder)


@on_ranks(2)
def test_transformers_models_within_a_module_get_the_files_of_their_architecture(tmp_path):
    def build():
        members = {"policy": mixtral(), "teacher": mixtral(), "other": llama(), "eye": vit()}
        return nn.ModuleDict(members)

    reference, model = mixtral(), build()
    # The Llama has many names in common with those files.
    expected = model.state_dict()
    expected |= reference.state_dict(prefix="policy.") | reference.state_dict(prefix="teacher.")
    with pytest.warns(sw.ShardweaveWarning, match=r"no weights for .*other\.model"):
        state = loaded(model, saved(reference, tmp_path))
    close(state, expected, **EXACT)
    save_file(state, file := tmp_path / f"{rank()}.safetensors")
    close(loaded(on_meta(build), file), state, **EXACT)
    holder = on_meta(lambda: nn.ModuleDict({"model": mixtral()}))
    state = loaded(holder, saved(reference, tmp_path))
    close(state, reference.state_dict(prefix="model."), **EXACT)


@on_ranks(2)
def test_the_towers_of_one_checkpoint_fill_two_models(tmp_path):
    reference = clip()

    def build():
        text = transformers.CLIPTextModel(reference.config.text_config)
        image = transformers.CLIPVisionModel(reference.config.vision_config)
        return nn.ModuleDict({"text": text, "image": image})

    folder = saved(reference, tmp_path)
    expected = transformers.CLIPTextModel.from_pretrained(folder).state_dict(prefix="text.")
    expected |= transformers.CLIPVisionModel.from_pretrained(folder).state_dict(prefix="image.")
    close(loaded(on_meta(build), folder), expected, **EXACT)


@on_ranks(2)
def test_a_tie_that_the_files_contradict_is_refused(tmp_path):
    reference = llama(tie_word_embeddings=False)
    folder = saved(reference, tmp_path)
    tensors = tensors_in(folder)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, folder / "model.safetensors")
    close(loaded(on_meta(llama, tie_word_embeddings=True), folder), tensors, **EXACT)
    tensors["lm_head.weight"][-1] += 1  # Only the last rank reads this row.
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(sw.ShardweaveError, match=r"ties model\.embed_tokens\.weight to lm_head"):
        loaded(on_meta(llama, tie_word_embeddings=True), folder)


@on_ranks(2)
def test_quantised_and_incomplete_files_are_refused_by_cause(tmp_path):
    folder = saved(mixtral(), tmp_path)
    tensors, file = tensors_in(folder), folder / "model.safetensors"
    expert = "model.layers.0.block_sparse_moe.experts.3.w1.weight"
    save_file({key: tensor for key, tensor in tensors.items() if key != expert}, file)
    with pytest.raises(sw.ShardweaveError, match=r"cannot convert .* to .*gate_up_proj"):
        loaded(on_meta(mixtral), folder)
    name = "model.layers.0.self_attn.q_proj.weight"
    codes = {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(1, 1)}
    save_file(tensors | codes, file)
    with pytest.raises(sw.ShardweaveError, match=r"quantised \(.*q_proj\.weight is torch\.float8"):
        loaded(on_meta(mixtral), folder)
    tensors[name.replace("weight", "qweight")] = tensors.pop(name).int()
    save_file(tensors, file)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "gptq"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(sw.ShardweaveError, match=r"quantised \(with gptq\)"):
        loaded(mixtral(), folder)


class Payload:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


@on_ranks(2)
def test_pickles_stream_and_run_no_code(tmp_path):
    reference = mixtral()
    folder = saved(reference, tmp_path)
    tensors, file = tensors_in(folder), folder / "pytorch_model.bin"
    tensors["lm_head.weight"] = tensors["lm_head.weight"].T.contiguous().T
    torch.save(tensors, file)
    (folder / "model.safetensors").rename(folder / "unused")
    close(loaded(on_meta(mixtral), folder), reference.state_dict(), **EXACT)
    torch.save(tensors, file, _use_new_zipfile_serialization=False)
    with pytest.raises(sw.ShardweaveError, match=r"format from before torch 1\.6"):
        loaded(on_meta(mixtral), folder)
    torch.save(tensors | {"extra": Payload(folder / "ran")}, file)
    with pytest.raises(sw.ShardweaveError, match="could run code"):
        loaded(on_meta(mixtral), folder)
    assert not (folder / "ran").exists()


@on_ranks(2)
def test_hub_names_resolve_and_wrong_ones_fail_on_every_rank(tmp_path):
    reference, commit = mixtral(), "0" * 40
    cache = tmp_path / f"cache-{rank()}"
    repository = cache / "models--tiny--mixtral"
    for name in ("refs", "snapshots"):
        (repository / name).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    saved(reference, tmp_path, max_shard_size=4000).rename(repository / "snapshots" / commit)
    offline = {"HF_HUB_OFFLINE": True, "HF_HUB_CACHE": str(cache)}
    with mock.patch.multiple(huggingface_hub.constants, **offline):
        close(loaded(on_meta(mixtral), "tiny/mixtral"), reference.state_dict(), **EXACT)
        with pytest.raises(
            sw.ShardweaveError, match="tiny/mistral does not exist here, and cannot"
        ):
            loaded(on_meta(mixtral), ["tiny/mixtral", "tiny/mistral"][rank()])
    with pytest.raises(sw.ShardweaveError, match=r"nowhere does not exist\. Pass"):
        loaded(on_meta(mixtral), tmp_path / "nowhere")


@on_ranks(2)
def test_a_plain_model_needs_no_transformers(tmp_path):
    reference, file = models.Stack(1), tmp_path / f"{rank()}.safetensors"
    save_file(reference.state_dict(), file)
    hidden = [name for name in sys.modules if name.startswith(("transformers", "huggingface_hub"))]
    with mock.patch.dict(sys.modules, dict.fromkeys(hidden)):
        state = loaded(on_meta(models.Stack, 1), file)
    close(state, reference.state_dict(), **EXACT)


@on_ranks(1)
def test_a_layer_that_the_model_lacks_is_warned_of(tmp_path):
    models.decoder(3)[0].save_pretrained(tmp_path)
    with pytest.warns(sw.ShardweaveWarning, match=r"no place for model\.layers\.2\."):
        sw.shard(models.decoder(2)[0], sw.init(device="cpu"), weights=tmp_path)
