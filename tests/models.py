"""Small models of each family. A builder returns (model, loss_fn, batch_of(rows, seed))."""

from importlib import metadata

import torch
from torch import nn
from torch.nn import functional

VOCABULARY = 37
IS_TRANSFORMERS_5_17 = metadata.version("transformers").startswith("5.17.")


def draw(seed):
    return torch.Generator().manual_seed(seed)


def tokens(rows, seed=0, length=6, vocabulary=VOCABULARY):
    return torch.randint(1, vocabulary, (rows, length), generator=draw(seed))


def features(rows, seed=0, width=8):
    return torch.randn(rows, width, generator=draw(seed))


def mean_square(model, batch):
    return model(batch).square().mean()


def next_token(model, batch):
    return functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def own_loss(model, batch):
    return model(**batch).loss


class Block(nn.Module):
    def __init__(self, width=8, dropout=0.0):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width + 1), nn.Linear(2 * width + 1, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.down(self.dropout(functional.gelu(self.up(self.norm(x)))))


class Stack(nn.Module):
    def __init__(self, depth=3, width=8, dropout=0.0):
        super().__init__()
        self.layers = nn.ModuleList(Block(width, dropout) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Language(Stack):
    def __init__(self, depth=3, width=8, vocabulary=VOCABULARY, tied=True, dropout=0.0):
        super().__init__(depth, width, dropout)
        self.embed = nn.Embedding(vocabulary, width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(super().forward(self.embed(ids)))


def plain(depth=5):
    return Language(depth), next_token, tokens


def _text(rows, seed=0):
    return {"input_ids": tokens(rows, seed), "labels": tokens(rows, seed)}


_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}


def decoder(depth=3, **changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"num_hidden_layers": depth, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
    config = LlamaConfig(**{"tie_word_embeddings": True} | sizes | _SIZES | changes)
    return LlamaForCausalLM(config), own_loss, _text


def gpt2(dropout=0.0, depth=2):
    from transformers import GPT2Config, GPT2LMHeadModel

    settings = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    settings |= {"bos_token_id": 0, "eos_token_id": 0}
    config = GPT2Config(
        vocab_size=VOCABULARY, n_embd=16, n_layer=depth, n_head=2, n_positions=16, **settings
    )
    return GPT2LMHeadModel(config), own_loss, _text


_STILL = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def encoder(depth=2):
    from transformers import BertConfig, BertForMaskedLM

    def padded(rows, seed=0):
        mask = torch.arange(6) < torch.randint(3, 7, (rows, 1), generator=draw(seed))
        return {**_text(rows, seed), "attention_mask": mask.long()}

    config = BertConfig(vocab_size=VOCABULARY, num_hidden_layers=depth, **_SIZES, **_STILL)
    return BertForMaskedLM(config), own_loss, padded


def encoder_decoder(depth=3):
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_decoder_layers": depth}
    config = T5Config(
        vocab_size=VOCABULARY, num_heads=2, dropout_rate=0.0, decoder_start_token_id=0, **sizes
    )
    return T5ForConditionalGeneration(config), own_loss, _text


def _mixture(kind, depth, **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"num_hidden_layers": depth, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
    config = AutoConfig.for_model(kind, **sizes | _SIZES | settings)
    return AutoModelForCausalLM.from_config(config), own_loss, _text


def experts(depth=2, count=4, **changes):
    return _mixture("mixtral", depth, num_local_experts=count, **changes)


def qwen_experts(depth=2):
    sizes = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 8}
    return _mixture("qwen3_moe", depth, **sizes)


def deepseek(depth=2):
    """It has a shared expert, routes by groups, and has keys that are longer than its values."""
    heads = {
        "qk_rope_head_dim": 2,
        "qk_nope_head_dim": 4,
        "v_head_dim": 4,
        "num_key_value_heads": 4,
    }
    routing = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
    sizes = {"moe_intermediate_size": 8, "kv_lora_rank": 8, "q_lora_rank": 8}
    return _mixture("deepseek_v3", depth, first_k_dense_replace=0, **heads, **routing, **sizes)


def gpt_oss(depth=2):
    """Its experts have biases, and its attention has sinks, a window and no fused kernel."""
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 4, "sliding_window": 4}
    model, loss_fn, batch_of = _mixture("gpt_oss", depth, **sizes)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.1)
    return model, loss_fn, batch_of


MIXTURES = [experts, qwen_experts, deepseek, gpt_oss]


def _images(rows, seed=0):
    return {
        "pixel_values": torch.randn(rows, 3, 16, 16, generator=draw(seed)),
        "labels": torch.randint(3, (rows,), generator=draw(seed)),
    }


def vision(depth=3):
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"image_size": 16, "patch_size": 8, "num_hidden_layers": depth, "num_labels": 3}
    return ViTForImageClassification(ViTConfig(**sizes, **_SIZES, **_STILL)), own_loss, _images


def convolutional(depth=2):
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[depth, 1], num_labels=3)
    return ResNetForImageClassification(config).eval(), own_loss, _images


FAMILIES = [plain, decoder, gpt2, encoder, encoder_decoder, experts, vision, convolutional]
