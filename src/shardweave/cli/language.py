"""Causal language models and their tokenizers, through transformers. No remote code is run."""

from __future__ import annotations

import json
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
import transformers
from torch import Tensor

from shardweave.cli import architectures
from shardweave.cli.data.batches import IGNORED, Labelled
from shardweave.cli.data.templates import Template
from shardweave.errors import ShardweaveWarning, UsageError, listing, require
from shardweave.state import hub
from shardweave.state.weight_files import NotStreamable, has_weights
from shardweave.state.weights import Weights

if TYPE_CHECKING:  # Each takes seconds to import, and peft is optional.
    from peft import PeftModel
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

_BUILT_IN_VOCABULARY = 2048
_END = "<|end|>"

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class Built(NamedTuple):
    model: PreTrainedModel | PeftModel
    weights: Path | None  # The files to stream into its shards, if they are not loaded already.
    is_pretrained: bool


def configuration(name: str | None) -> PreTrainedConfig:
    """Of a hub name or a folder, or with None of the built-in model."""
    if name is None:
        return transformers.LlamaConfig(
            vocab_size=_BUILT_IN_VOCABULARY,
            hidden_size=192,
            intermediate_size=512,
            num_hidden_layers=4,
            num_attention_heads=3,
            tie_word_embeddings=True,
            bos_token_id=0,
            eos_token_id=0,
        )
    if Path(name, "adapter_config.json").exists() and not Path(name, "config.json").exists():
        raise UsageError(
            f"{name} holds only adapters. Pass the merged model, which a run keeps in merged/."
        )
    try:
        config: PreTrainedConfig = transformers.AutoConfig.from_pretrained(
            name, trust_remote_code=False
        )
    except Exception as error:  # The hub, the network and the parser each have their own kinds.
        if isinstance(cause := error.__context__, json.JSONDecodeError | UnicodeDecodeError):
            raise UsageError(
                f"The configuration of {name!r} must be plain JSON in UTF-8: {cause}."
            ) from error
        reason = str(error).strip().splitlines()[0]
        raise UsageError(
            f"Cannot open the model {name!r} as a folder or as a hub name: {reason}"
        ) from error
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UsageError(
            f"{name} is a {config.model_type} model, not a causal language model. "
            "Use the library for it."
        )
    if (
        type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        and getattr(config, "is_decoder", None) is False
        and not config.is_encoder_decoder
    ):
        raise UsageError(
            f"{name} is an encoder, in which a token sees the one that it should predict. Set "
            '"is_decoder" to true in its config.json, or use the library for it.'
        )
    return config


def parsed_configuration(content: Mapping[str, object]) -> PreTrainedConfig:
    """From what a config.json would hold."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(content))
        return configuration(folder)


def weights_folder(name: str | None) -> Path | None:
    """Where the model's weights are, fetched if need be; None if it starts from scratch."""
    if name is None:
        return None
    path = hub.locate(name)
    return path if path.is_dir() and has_weights(path) else None


def copy_generation_config(name: str | None, target: Path) -> None:
    """Give the folder `target` the model's defaults for generation, if it has any."""
    source, file = weights_folder(name), "generation_config.json"
    if source and (source / file).exists():
        shutil.copyfile(source / file, target / file)


def stop_at_end_of_turn(tokenizer_folder: Path, target: Path) -> None:
    """A base model's settings know only the end of a text, so it would talk on after its answer."""
    file = target / "generation_config.json"
    if not file.exists():
        return
    own_tokenizer = tokenizer(str(tokenizer_folder), ())
    token = Template(own_tokenizer).end_of_turn
    config = json.loads(file.read_text(encoding="utf-8"))
    known = config.get("eos_token_id")
    stops = [known] if isinstance(known, int) else known or []
    if token and (stop := own_tokenizer.convert_tokens_to_ids(token)) not in stops:
        config["eos_token_id"] = [*stops, stop]
        file.write_text(json.dumps(config, indent=2), encoding="utf-8")


def tokenizer(name: str | None, texts: Iterable[str]) -> PreTrainedTokenizerBase:
    """The model's own, or for the built-in model one learned from the data."""
    if name is None:
        tokenizers = require("tokenizers", "train")
        learned = tokenizers.ByteLevelBPETokenizer()
        learned.train_from_iterator(
            texts, _BUILT_IN_VOCABULARY, show_progress=False, special_tokens=[_END]
        )
        parsed = tokenizers.Tokenizer.from_str(learned.to_str())
        return transformers.PreTrainedTokenizerFast(tokenizer_object=parsed, eos_token=_END)
    try:
        found = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(found) <= len(found.all_special_ids):
            raise ValueError("its vocabulary is empty")
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(
            f"{name} has no usable tokenizer ({error}). Save one beside its config.json."
        ) from error
    return found


def on_meta(config: PreTrainedConfig) -> PreTrainedModel:
    with torch.device("meta"):
        model: PreTrainedModel = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, trust_remote_code=False
        )
    return model


def build(name: str | None, lora_rank: int) -> Built:
    """The model in training mode. It is on the meta device, unless its weights cannot stream."""
    base, weights = on_meta(configuration(name)), weights_folder(name)
    is_pretrained = weights is not None
    if weights and not _can_stream(base, weights):
        # transformers can dequantise, untie and fill gaps, but each rank reads the whole model.
        base, weights = _load_unsharded(weights), None
    model = with_adapters(base, name, lora_rank) if lora_rank else base
    model.train()
    return Built(model, weights, is_pretrained)


def with_adapters(base: PreTrainedModel, name: str | None, rank: int) -> PeftModel:
    peft = require("peft", "lora")
    adapters = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        exclude_modules=architectures.routers(base) or None,
    )
    model: PeftModel = peft.get_peft_model(base, adapters)
    model.peft_config["default"].base_model_name_or_path = name
    # Adapters are made on their base layer's device, which may be meta, and no file holds them.
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.lora_A.to_empty(device="cpu")
            layer.lora_B.to_empty(device="cpu")
            layer.reset_lora_parameters("default", True)
    return model


def _load_unsharded(weights: Path) -> PreTrainedModel:
    try:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(
            weights, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
    except Exception as error:  # Each quantiser and each parser has its own kinds.
        raise UsageError(
            f"{weights} cannot be streamed, and transformers cannot load it whole: {error}"
        ) from error
    # transformers' annotation leaves the report out.
    model, report = cast("tuple[PreTrainedModel, dict[str, Iterable[str]]]", loaded)
    if codes := [name for name, p in model.named_parameters() if _is_float8(p) and p.requires_grad]:
        raise UsageError(
            f"{weights} is quantised, so {listing(codes)} cannot be trained. Use an unquantised "
            "checkpoint."
        )
    if missing := sorted(report["missing_keys"]):
        warnings.warn(
            f"{weights} has no weights for {listing(missing, 12)}. They start from random values. "
            "If they are not new, check that the files are complete.",
            ShardweaveWarning,
            stacklevel=1,
        )
    return model


def _is_float8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype.itemsize == 1


def _can_stream(model: PreTrainedModel, weights: Path) -> bool:
    try:
        return Weights(model, weights).can_fill_model()
    except NotStreamable:
        return False


def loss(model: Any, batch: Tensor | Labelled) -> tuple[Tensor, Tensor | int]:
    """The loss summed over the scored tokens, and their count: so every token weighs the same."""
    if isinstance(batch, Tensor):
        predicted = batch.shape[0] * (batch.shape[1] - 1)
        return model(input_ids=batch, labels=batch).loss * predicted, predicted
    inputs = {name: value for name, value in batch.items() if name != "targets"}
    # With a cache, transformers would not look for the beginnings of packed sequences.
    output = model(**inputs, use_cache=False)
    # The model's own loss is a mean, which is NaN for rows of padding.
    targets, logits = batch["targets"].flatten(), output.logits.flatten(0, 1).float()
    total = torch.nn.functional.cross_entropy(
        logits, targets, ignore_index=IGNORED, reduction="sum"
    )
    return total, (targets != IGNORED).sum()


def sample(exported: Path, prompt: str) -> str:
    """Some text that the exported model writes after `prompt`."""
    model = transformers.AutoModelForCausalLM.from_pretrained(exported)
    own_tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    ids = torch.tensor([own_tokenizer.encode(prompt)])
    generated = model.generate(ids, max_new_tokens=60, do_sample=True, top_k=10, pad_token_id=0)
    return str(own_tokenizer.decode(generated[0]))
