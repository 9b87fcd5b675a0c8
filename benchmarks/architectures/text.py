"""Language models from transformers: decoders, encoders, and both together."""

import torch

from .case import ROWS, Recipe
from .configs import WIDTH, classifier_maker, model_maker
from .inputs import IGNORED, LENGTH, classes, next_tokens, padded_text, target_text


def _left_padded(number):
    return {name: tensor.flip(1) for name, tensor in next_tokens(number).items()}


def _short_and_long(number):
    """Every other micro-batch outgrows the trained context, each time by more.

    Dynamic RoPE remembers the longest sequence until a short one comes. With these lengths its
    frequencies do not depend on how the micro-batches are dealt to ranks.
    """
    return next_tokens(number, LENGTH + number if number % 2 else 8)


def _masked_tokens(number):
    batch = next_tokens(number)
    batch["labels"][:, ::2] = IGNORED
    return batch


def _with_global_attention(number):
    is_global = torch.zeros(ROWS, LENGTH, dtype=torch.long)
    is_global[0, : 1 + number % 2] = is_global[1, 0] = 1
    return _masked_tokens(number) | {"global_attention_mask": is_global}


def _classified(number):
    return padded_text(number) | {"labels": classes()}


def _answer_spans(number):
    starts = torch.randint(4, (ROWS,))
    return padded_text(number) | {"start_positions": starts, "end_positions": starts + 2}


def _translation(number):
    return padded_text(number) | {"labels": target_text(number)}


def _decoder(model_type, microbatch=next_tokens, **changes):
    return Recipe(model_maker("AutoModelForCausalLM", model_type, **changes), microbatch)


def _encoder(model_type, microbatch=_masked_tokens, **changes):
    return Recipe(model_maker("AutoModelForMaskedLM", model_type, **changes), microbatch)


def _classifier(model_type, **changes):
    maker = classifier_maker("AutoModelForSequenceClassification", model_type, **changes)
    return Recipe(maker, _classified)


def _seq2seq(model_type, **changes):
    return Recipe(model_maker("AutoModelForSeq2SeqLM", model_type, **changes), _translation)


# The window is shorter than the text, so that it masks something.
SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 8,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
_GROUPED_EXPERTS = {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1}
_MAMBA2_MIXER = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}

_DENSE = {
    "llama": _decoder("llama"),
    "llama-left-padded": _decoder("llama", _left_padded, attn_implementation="eager"),
    "llama-dynamic-rope": _decoder(
        "llama",
        _short_and_long,
        max_position_embeddings=10,
        rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
    ),
    "mistral": _decoder("mistral", sliding_window=4),
    "qwen2": _decoder("qwen2"),
    "qwen3": _decoder("qwen3"),
    "qwen3-classifier": _classifier("qwen3"),
    "gemma": _decoder("gemma"),
    "gemma2": _decoder("gemma2", **SLIDING),
    "gemma3-text": _decoder("gemma3_text", **SLIDING),
    "phi": _decoder("phi"),
    "phi3-longrope": _decoder(
        "phi3",
        _short_and_long,
        original_max_position_embeddings=10,
        rope_parameters={
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "short_factor": [1.0] * 4,
            "long_factor": [1.0, 2.0, 3.0, 4.0],
        },
    ),
    "gpt2": _decoder("gpt2"),
    "gpt-neo": _decoder("gpt_neo", attention_types=[[["global", "local"], 1]], window_size=4),
    "gpt-neox": _decoder("gpt_neox"),
    "gpt-j": _decoder("gptj", rotary_dim=4),
    "gpt-bigcode": _decoder("gpt_bigcode"),
    "opt": _decoder("opt"),
    "bloom": _decoder("bloom"),
    "falcon": _decoder("falcon"),
    "mpt": _decoder("mpt"),
    "olmo2": _decoder("olmo2"),
    "cohere2": _decoder("cohere2", **SLIDING),
    "granite": _decoder("granite"),
    "starcoder2": _decoder("starcoder2"),
    "smollm3": _decoder("smollm3", no_rope_layer_interval=2),
    "glm4": _decoder("glm4"),
}
_EXPERTS = {
    "mixtral": _decoder("mixtral", output_router_logits=True),
    "qwen2-moe": _decoder("qwen2_moe"),
    "qwen3-moe": _decoder("qwen3_moe"),
    "olmoe": _decoder("olmoe"),
    "phi-moe": _decoder("phimoe"),
    "granite-moe": _decoder("granitemoe"),
    "deepseek-v2": _decoder("deepseek_v2", first_k_dense_replace=1, **_LATENT_ATTENTION),
    "deepseek-v3": _decoder("deepseek_v3", **_GROUPED_EXPERTS, **_LATENT_ATTENTION),
    "glm4-moe": _decoder("glm4_moe", **_GROUPED_EXPERTS),
    "gpt-oss": _decoder("gpt_oss", max_position_embeddings=131072, **SLIDING),
    "llama4": _decoder("llama4_text", intermediate_size_mlp=48, attention_chunk_size=4),
    "dbrx": _decoder(
        "dbrx",
        attn_config={"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
        ffn_config={"hidden_size": WIDTH, "ffn_hidden_size": 16, "moe_top_k": 2},
    ),
    "jetmoe": _decoder("jetmoe", kv_channels=8),
}
_RECURRENT = {
    "mamba": _decoder("mamba", state_size=4),
    "mamba2": _decoder("mamba2", num_heads=8, n_groups=2, state_size=4, chunk_size=8),
    "rwkv": _decoder("rwkv", attention_hidden_size=WIDTH),
    "jamba": _decoder("jamba", attn_layer_period=2, attn_layer_offset=1, mamba_d_state=4),
    "bamba": _decoder("bamba", attn_layer_indices=[1], **_MAMBA2_MIXER),
    "lfm2": _decoder("lfm2", full_attn_idxs=[1]),
    "recurrent-gemma": _decoder(
        "recurrent_gemma", lru_width=WIDTH, block_types=["recurrent", "attention"]
    ),
    "qwen3-next": _decoder(
        "qwen3_next",
        layer_types=["linear_attention", "full_attention"],
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    ),
}
_ENCODERS = {
    "bert": _encoder("bert"),
    "bert-answers": Recipe(model_maker("AutoModelForQuestionAnswering", "bert"), _answer_spans),
    "roberta": _classifier("roberta"),
    "distilbert": _encoder("distilbert"),
    "albert": _encoder("albert"),
    "electra": _encoder("electra"),
    "deberta-v2": _encoder("deberta-v2", relative_attention=True, pos_att_type=["p2c", "c2p"]),
    "modernbert": _encoder("modernbert", local_attention=4, cls_token_id=1, sep_token_id=2),
    "mpnet": _encoder("mpnet"),
    "convbert": _encoder("convbert"),
    "esm": _encoder("esm", position_embedding_type="rotary"),
    "longformer": _encoder("longformer", _with_global_attention, attention_window=8),
}
_ENCODER_DECODERS = {
    "t5": _seq2seq("t5", decoder_start_token_id=0),
    "mt5": _seq2seq("mt5"),
    "long-t5": _seq2seq("longt5", decoder_start_token_id=0, local_radius=3),
    "bart": _seq2seq("bart"),
    "mbart": _seq2seq("mbart"),
    "marian": _seq2seq("marian", decoder_vocab_size=None),
    "pegasus": _seq2seq("pegasus"),
    "m2m-100": _seq2seq("m2m_100"),
    "led": _seq2seq("led", attention_window=4, max_encoder_position_embeddings=16),
    "switch-transformers": _seq2seq(
        "switch_transformers",
        decoder_start_token_id=0,
        num_sparse_encoder_layers=1,
        num_sparse_decoder_layers=1,
    ),
}
NOT_DENSE = {*_EXPERTS, *_RECURRENT, "switch-transformers"}
RECIPES = _DENSE | _EXPERTS | _RECURRENT | _ENCODERS | _ENCODER_DECODERS
