"""Which of a model's files `train` streams, and which transformers has to load whole."""

import pytest
import torch
from pretrained import llama, mixtral, randomised, tensors_in
from reference import close
from transformers import AutoConfig, AutoModelForCausalLM, BertConfig

from shardweave import ShardweaveError
from shardweave.cli import language


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_converted_weights_are_left_to_stream(lora_rank, tmp_path):
    mixtral().save_pretrained(tmp_path)
    built = language.build(str(tmp_path), lora_rank)
    assert built.weights == tmp_path and built.model.lm_head.weight.is_meta


def test_an_old_pickle_is_loaded_whole(tmp_path):
    model = randomised(llama())
    model.config.save_pretrained(tmp_path)
    file = tmp_path / "pytorch_model.bin"
    torch.save(model.state_dict(), file, _use_new_zipfile_serialization=False)
    built = language.build(str(tmp_path), 0)
    assert built.weights is None and built.is_pretrained
    close(built.model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_tie_that_the_files_contradict_is_dropped_as_transformers_does(tmp_path):
    model = randomised(llama(tie_word_embeddings=False))
    model.save_pretrained(tmp_path)
    model.config.tie_word_embeddings = True
    model.config.save_pretrained(tmp_path)
    built = language.build(str(tmp_path), 0)
    close(built.model.state_dict(), tensors_in(tmp_path), rtol=0, atol=0)


def test_an_encoder_is_refused_until_it_is_made_causal(tmp_path):
    BertConfig().save_pretrained(tmp_path)
    with pytest.raises(ShardweaveError, match="is an encoder"):
        language.configuration(str(tmp_path))
    BertConfig(is_decoder=True).save_pretrained(tmp_path)
    assert language.configuration(str(tmp_path)).is_decoder


@pytest.mark.parametrize("kind", ["llama4_text", "phimoe"])
def test_a_router_that_is_a_linear_layer_does_not_break_lora(kind):
    sizes = {
        "vocab_size": 31,
        "hidden_size": 16,
        "intermediate_size": 8,
        "intermediate_size_mlp": 8,
    }
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    base = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes, **heads)).eval()
    ids = torch.arange(4)[None]
    expected = base(ids).logits
    close(language.with_adapters(base, None, 2)(ids).logits, expected)
