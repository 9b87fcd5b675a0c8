"""Causal language models and their tokenizers, through transformers. No remote code is run."""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from shardweave.errors import ShardweaveWarning, UsageError, listing, require
from shardweave.state.weights import WeightFiles

_BUILT_IN_VOCABULARY = 2048
_END = "<|end|>"
_auto: Any = transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def configuration(name: str | None) -> Any:
    if name is None:
        return _auto.LlamaConfig(
            vocab_size=_BUILT_IN_VOCABULARY,
            hidden_size=192,
            intermediate_size=512,
            num_hidden_layers=4,
            num_attention_heads=3,
            tie_word_embeddings=True,
            bos_token_id=0,
            eos_token_id=0,
        )
    try:
        config = _auto.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The hub, the network and the parser each have their own kinds.
        reason = str(error).strip().splitlines()[0]
        raise UsageError(
            f"Cannot open the model {name!r} as a folder or as a hub name: {reason}"
        ) from error
    if type(config) not in _auto.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UsageError(
            f"{name} is a {config.model_type} model, not a causal language model. Use the library for it."
        )
    return config


def folder(name: str | None) -> Path | None:
    """Where the model's weights are, fetched if need be; None if it starts from scratch."""
    if name is None:
        return None
    path = Path(name)
    for kind in ("*.safetensors", "pytorch_model*.bin"):
        if not Path(name).exists():
            download = require("huggingface_hub", "train").snapshot_download
            path = Path(download(name, allow_patterns=["*.json", kind], ignore_patterns=["*/*"]))
        if path.is_dir() and any(path.glob(kind)):
            return path
    return None


def tokenizer(name: str | None, texts: Iterable[str]) -> Any:
    """The model's own, or for the built-in model one learned from the data."""
    if name is None:
        learned = require("tokenizers", "train").ByteLevelBPETokenizer()
        learned.train_from_iterator(
            texts, _BUILT_IN_VOCABULARY, show_progress=False, special_tokens=[_END]
        )
        parsed = require("tokenizers", "train").Tokenizer.from_str(learned.to_str())
        return _auto.PreTrainedTokenizerFast(tokenizer_object=parsed, eos_token=_END)
    try:
        found = _auto.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(found) <= len(found.all_special_ids):
            raise ValueError("its vocabulary is empty")
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(
            f"{name} has no usable tokenizer ({error}). Save one beside its config.json."
        ) from error
    return found


def on_meta(config: Any) -> Any:
    with torch.device("meta"):
        return _auto.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, trust_remote_code=False
        )


def build(name: str | None, lora_rank: int) -> tuple[Any, Path | None, bool]:
    """The model, the files to stream into its shards, and whether it is pretrained."""
    model, weights = on_meta(configuration(name)), folder(name)
    pretrained = weights is not None
    if weights and not _can_stream(model, weights):
        # transformers converts these as it loads, so each rank reads the whole model once.
        model, weights = _read_whole(weights), None
    if lora_rank:
        peft = require("peft", "lora")
        adapters = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=lora_rank,
            lora_alpha=2 * lora_rank,
            target_modules="all-linear",
        )
        model = peft.get_peft_model(model, adapters)
        model.peft_config["default"].base_model_name_or_path = name
        for layer in model.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.lora_A.to_empty(device="cpu")
                layer.lora_B.to_empty(device="cpu")
                layer.reset_lora_parameters("default", True)
    return model.train(), weights, pretrained


def _read_whole(weights: Path) -> Any:
    model, report = _auto.AutoModelForCausalLM.from_pretrained(
        weights, dtype=torch.float32, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        warnings.warn(
            f"{weights} has no weights for {listing(missing, 12)}. They start from random values. "
            "If they are not new, check that the files are complete.",
            ShardweaveWarning,
            stacklevel=1,
        )
    return model


def _can_stream(model: Any, weights: Path) -> bool:
    if not any(weights.glob("*.safetensors")):
        return False
    files = WeightFiles(weights, model.base_model_prefix)
    names: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return all(map(files.key, names.values()))


def loss(model: Any, ids: Tensor) -> tuple[Tensor, int]:
    """Summed over tokens, so that ranks and micro-batches may have any number of rows."""
    predicted = ids.shape[0] * (ids.shape[1] - 1)
    return model(input_ids=ids, labels=ids).loss * predicted, predicted


def sample(exported: Path, prompt: str) -> str:
    model, reader = (
        _auto.AutoModelForCausalLM.from_pretrained(exported),
        _auto.AutoTokenizer.from_pretrained(exported),
    )
    ids = torch.tensor([reader.encode(prompt)])
    return str(
        reader.decode(
            model.generate(ids, max_new_tokens=60, do_sample=True, top_k=10, pad_token_id=0)[0]
        )
    )
