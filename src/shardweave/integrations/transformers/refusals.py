"""The arguments of a Trainer that shardweave cannot honour."""

from typing import Any

from shardweave.errors import UsageError

_ITSELF = (
    "shardweave spreads the model itself. Leave it out, and set the layout in shardweave={...}."
)
# These step inside the backward pass, or hand a shard to a kernel that takes it for a whole tensor.
_UNFIT_OPTIMIZERS = ("layerwise", "lomo", "bnb", "paged", "8bit", "4bit", "32bit", "apex", "xla")


def refuse_unfit(args: Any, model: Any) -> None:
    optimizer = getattr(args.optim, "value", args.optim)
    checkpointing = args.activation_checkpointing_kwargs or {}
    devices = set((getattr(model, "hf_device_map", None) or {}).values())
    refusals = {
        "deepspeed": (args.deepspeed, _ITSELF),
        "fsdp": (args.fsdp, _ITSELF),
        "parallelism_config": (args.parallelism_config, _ITSELF),
        "device_map": (len(devices) > 1, _ITSELF),
        "distributed_config": (
            getattr(model, "is_distributed_loading_by_transformers", False),
            _ITSELF,
        ),
        f"One process with {args.n_gpu} GPUs": (
            args.n_gpu > 1,
            "Start one process for each GPU, with torchrun.",
        ),
        "auto_find_batch_size": (
            args.auto_find_batch_size,
            "Set shardweave={'memory_budget': ...}, and the planner fits the step into it.",
        ),
        "average_tokens_across_devices=False": (
            args.world_size > 1 and not args.average_tokens_across_devices,
            "The loss is always the mean over all ranks' tokens. Leave it out.",
        ),
        "train_sampling_strategy='batch_rebalance'": (
            args.train_sampling_strategy == "batch_rebalance",
            "Use 'group_by_length'.",
        ),
        f"optim={optimizer!r}": (
            any(word in optimizer for word in _UNFIT_OPTIMIZERS),
            "Use 'adamw_torch_fused'. Its state is sharded, so each rank holds only a part.",
        ),
        f"torch_compile_backend={args.torch_compile_backend!r}": (
            args.torch_compile_backend not in (None, "inductor"),
            "shardweave compiles with Inductor. Leave it out.",
        ),
        "torch_compile_mode": (
            args.torch_compile_mode not in (None, "default"),
            "shardweave chooses how it compiles. Leave it out.",
        ),
        "Offloading activations": (
            checkpointing.get("offload") or getattr(args, "activation_offloading", False),
            "Set shardweave={'memory_budget': ...} instead.",
        ),
        "use_vllm": (
            getattr(args, "use_vllm", False),
            "TRL would hand vLLM the shards. Leave it out, and the model itself generates.",
        ),
        "bf16_full_eval": (args.bf16_full_eval, "Use bf16=True."),
        "fp16_full_eval": (args.fp16_full_eval, "Use bf16=True."),
        "save_on_each_node": (
            args.save_on_each_node,
            "Save to a file system that all hosts share.",
        ),
        "enable_jit_checkpoint": (
            args.enable_jit_checkpoint,
            "A signal reaches ranks at different steps, and all must save together. Use save_steps.",
        ),
    }
    for name, (is_set, remedy) in refusals.items():
        if is_set:
            raise UsageError(f"{name} cannot be used with shardweave. {remedy}")


def refuse_unshared_cache(args: Any, dataset: object) -> None:
    """TRL's first rank writes those numbers beside the dataset, and the others read them there."""
    precomputes = getattr(args, "precompute_ref_log_probs", False) and args.world_size > 1
    if precomputes and not getattr(dataset, "cache_files", True):
        raise UsageError(
            "On several ranks, precompute_ref_log_probs needs a dataset that is in files. Load it "
            "with load_dataset or load_from_disk."
        )
