"""Shrinks a configuration of transformers, whatever it calls its sizes."""

import re

from .inputs import BOS, CLASSES, EOS, IMAGE_SIZE, PAD, VOCABULARY

WIDTH = 32
# Each value, and the names that it goes by. A configuration gets those that it has.
_SETTINGS = [
    (WIDTH, "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim pooler_hidden_size"),
    (48, "intermediate_size ffn_dim d_ff d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim"),
    (2, "num_hidden_layers num_layers n_layer n_layers num_decoder_layers"),
    (2, "encoder_layers decoder_layers encoder_num_hidden_layers decoder_num_hidden_layers"),
    (4, "num_attention_heads num_heads n_head n_heads"),
    (4, "encoder_attention_heads decoder_attention_heads"),
    (2, "num_key_value_heads"),
    (8, "head_dim d_kv"),
    (4, "num_experts num_local_experts n_routed_experts"),
    (2, "num_experts_per_tok"),
    (16, "moe_intermediate_size shared_expert_intermediate_size projection_dim"),
    (64, "max_position_embeddings n_positions max_seq_len"),
    (VOCABULARY, "vocab_size"),
    (PAD, "pad_token_id"),
    (BOS, "bos_token_id decoder_start_token_id"),
    (EOS, "eos_token_id"),
    (IMAGE_SIZE, "image_size"),
    (4, "patch_size"),
]
_RANDOM = re.compile("dropout|pdrop|layerdrop|drop_path|drop_rate|jitter")


def tiny_config(model_type, **changes):
    """Two narrow layers, and nothing random. A change that is a function gives a part's config."""
    from transformers import AutoConfig

    defaults = AutoConfig.for_model(model_type).to_dict()
    settings = {
        name: value for value, names in _SETTINGS for name in names.split() if name in defaults
    }
    for name, value in defaults.items():
        if _RANDOM.search(name) and isinstance(value, float):
            settings[name] = 0.0
    for name, value in changes.items():
        settings[name] = value().to_dict() if callable(value) else value
    return AutoConfig.for_model(model_type, **settings)


def part(model_type, **changes):
    """The configuration of a tower inside a model, made when the model is."""
    return lambda: tiny_config(model_type, **changes)


def model_maker(class_name, model_type, **changes):
    """A function that builds one of transformers' classes, or the one that an auto class picks."""

    def make():
        import transformers

        model_class = getattr(transformers, class_name)
        config = tiny_config(model_type, **changes)
        if class_name.startswith("Auto"):
            return model_class.from_config(config)
        return model_class(config)

    return make


def classifier_maker(class_name, model_type, **changes):
    return model_maker(class_name, model_type, num_labels=CLASSES, **changes)
