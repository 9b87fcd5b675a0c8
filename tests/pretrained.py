"""Tiny transformers models, one for each way in which their files differ from them."""

import torch
import transformers
from safetensors.torch import load_file

_SIZES = {
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_TEXT = _SIZES | {"vocab_size": 31, "num_key_value_heads": 2}
_IMAGE = _SIZES | {"image_size": 8, "patch_size": 4}


def llama(**changes):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_TEXT | changes))


def mixtral(**changes):
    """With more than ten experts, their order by name is not their order by number."""
    config = transformers.MixtralConfig(**_TEXT | {"num_local_experts": 11} | changes)
    return transformers.MixtralForCausalLM(config)


def vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(**_IMAGE))


def llava():
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**_TEXT),
        vision_config=transformers.CLIPVisionConfig(**_IMAGE),
    )
    return transformers.LlavaForConditionalGeneration(config)


def clip():
    return transformers.CLIPModel(transformers.CLIPConfig(text_config=_TEXT, vision_config=_IMAGE))


def nomic_bert():
    return transformers.NomicBertModel(transformers.NomicBertConfig(**_SIZES, vocab_size=31))


def gpt2():
    config = transformers.GPT2Config(vocab_size=31, n_embd=16, n_layer=1, n_head=2, n_positions=8)
    return transformers.GPT2LMHeadModel(config)


KINDS = {
    "stacked and joined": mixtral,
    "renamed": vit,
    "renamed within submodels": llava,
    "split": nomic_bert,
    "tied": gpt2,
}


def randomised(model):
    """Biases and norms too, so that no two tensors could be swapped unnoticed."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.3)
    return model.eval()


def on_meta(build, *arguments, **changes):
    with torch.device("meta"):
        return build(*arguments, **changes)


def tensors_in(folder):
    files = folder.glob("*.safetensors")
    return {key: tensor for file in files for key, tensor in load_file(file).items()}
