"""What TRL's trainers need. Their losses read metrics on the host, which no graph can do."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from trl.trainer import sft_trainer

from shardweave.api import shard
from shardweave.eager.dropin import unsharded
from shardweave.integrations import patches
from shardweave.integrations.model_losses import IGNORED
from shardweave.integrations.transformers.trainer import Trainer
from shardweave.state.sharding import shardings_in

_GENERATE = "_generate_single_turn"


def base_for(cls: type) -> type[Trainer]:
    if issubclass(cls, sft_trainer.SFTTrainer):
        return SFTTrainer
    is_trls = any(base.__module__.startswith("trl.") for base in cls.__mro__)
    return EagerTrainer if is_trls else Trainer


class EagerTrainer(Trainer):
    """For DPO and its kin. They run on `shard`, and so does a reference model."""

    _is_planned = False

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        with self._generating_unsharded():
            super()._run_epoch(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self._generating_unsharded():
            return super().evaluation_loop(*args, **kwargs)

    @contextmanager
    def _generating_unsharded(self) -> Iterator[None]:
        """GRPO and its kin generate within a step, and each rank to a length of its own."""

        def generate(method: Callable[..., object], *args: object, **kwargs: object) -> object:
            with unsharded(self.model):
                return method(*args, **kwargs)

        with ExitStack() as undo:
            if hasattr(self, _GENERATE):
                patches.replace(undo, self, _GENERATE, generate)
            yield

    def _shard_model(self, training_loader: Any = None, other_loader: Any = None) -> None:
        super()._shard_model(training_loader, other_loader)
        reference = getattr(self, "ref_model", None)
        if reference is not None and not shardings_in(reference):
            options = dict(self._settings.model)
            if not any(parameter.is_meta for parameter in reference.parameters()):
                options.pop("weights", None)
            shard(reference, self.accelerator.device_mesh, **options)


class _Statistics(NamedTuple):
    """Sums over one micro-batch, from which SFT's logs are made."""

    scored: Tensor
    entropy: Tensor
    correct: Tensor
    tokens: Tensor
    aux_loss: Tensor
    batches: Tensor


class SFTTrainer(sft_trainer.SFTTrainer, Trainer):
    """SFT's loss in plain operators, with its statistics among the step's outputs.

    TRL's own selects the scored tokens by a mask on GPUs, so that its shapes follow the values.
    """

    args: Any
    model: Any
    _watched_from_the_start = (
        *Trainer._watched_from_the_start,
        *("aux_loss_enabled", "router_aux_loss_coef"),
    )

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        is_own = self.compute_loss_func is None and self.label_smoother is None
        if not is_own or self.accelerator.reports is None:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        arguments = {k: v for k, v in inputs.items() if k not in ("labels", "shift_labels")}
        arguments["use_cache"] = False
        if self.aux_loss_enabled:
            arguments["output_router_logits"] = True
        outputs = model(**arguments)
        logits = outputs.logits
        labels = _next_labels(inputs, logits.shape[1])
        is_scored = labels != IGNORED
        log_probs = logits.float().log_softmax(-1)
        losses = F.nll_loss(log_probs.flatten(0, 1), labels.flatten(), reduction="none")
        if self.args.loss_type == "dft":
            losses = losses * torch.exp(-losses.detach())
        count = is_scored.sum() if num_items_in_batch is None else num_items_in_batch
        loss = losses.sum() / torch.where(count > 0, count, 1)
        aux_loss = torch.zeros_like(loss)
        if self.aux_loss_enabled and outputs.router_logits:
            aux_loss = _balancing_loss(self.model, outputs.router_logits, inputs)
            rounds = 1 if num_items_in_batch is None else self.current_gradient_accumulation_steps
            loss = loss + self.router_aux_loss_coef * aux_loss / rounds
        with torch.no_grad():
            mask = inputs.get("attention_mask")
            statistics = _Statistics(
                scored=is_scored.sum(),
                entropy=-((log_probs.exp() * log_probs).sum(-1) * is_scored).sum(),
                # With the mask spelt out, tokens that are not scored can skip the head.
                correct=((logits.argmax(-1) == labels) & is_scored).sum(),
                tokens=(torch.ones_like(inputs["input_ids"]) if mask is None else mask).sum(),
                aux_loss=aux_loss,
                batches=torch.ones_like(loss),
            )
            self.accelerator.reports.append(torch.stack([each.double() for each in statistics]))
        return (loss, outputs) if return_outputs else loss

    def _note_reports(self, rounds: Tensor) -> None:
        mode = "train" if self.model.training else "eval"
        logs = self._metrics[mode]
        for sums in map(_Statistics._make, rounds.cpu()):
            scored = sums.scored.clamp(min=1)
            logs["entropy"].append(float(sums.entropy / scored))
            logs["mean_token_accuracy"].append(float(sums.correct / scored))
            if mode == "train":
                self._total_train_tokens += int(sums.tokens)
            logs["num_tokens"] = [self._total_train_tokens]
            if self.aux_loss_enabled:
                logs["aux_loss"].append(float(sums.aux_loss / sums.batches))


def _next_labels(inputs: Any, length: int) -> Tensor:
    """What each position must predict. Prompt tuning puts positions before those of the labels."""
    if "shift_labels" in inputs:
        labels: Tensor = inputs["shift_labels"]
        return F.pad(labels, (length - labels.shape[1], 0), value=IGNORED)
    labels = inputs["labels"]
    return F.pad(labels, (length - labels.shape[1], 1), value=IGNORED)[:, 1:]


def _balancing_loss(model: Any, router_logits: Any, inputs: Any) -> Any:
    experts, chosen = router_logits[0].shape[-1], model.config.get_text_config().num_experts_per_tok
    return load_balancing_loss_func(router_logits, experts, chosen, inputs.get("attention_mask"))
