"""A Trainer's `evaluate` and `predict`, in which each row of the data counts once."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from shardweave.capture import batches
from shardweave.eager.dropin import unsharded
from shardweave.integrations import dealing, patches
from shardweave.integrations.transformers.base import BaseTrainer
from shardweave.integrations.transformers.weighting import Share


class Evaluating(BaseTrainer):
    """It runs eagerly, which needs no compiling, unless the model runs only through its `Step`."""

    _is_loss_next = False  # Among what the loop gathers.
    _is_unchecked = False  # Whether a loader of the user's has yet to show that it splits the data.

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        self._shard_model(other_loader=dataloader)
        self._is_unchecked = dealing.dealer_of(dataloader) is None
        state = self.accelerator.gradient_state
        with contextlib.ExitStack() as stack:
            # The last round of the training data must not be taken for one of this loader's.
            stack.enter_context(patches.setting(state, dataloader_references=[None]))
            patches.replace(stack, self, "prediction_step", self._weighted_prediction_step)
            if self.gather_function == self.accelerator.gather:
                self.gather_function = self._gather_untrimmed
            if getattr(self.args, "predict_with_generate", False):
                stack.enter_context(unsharded(self.model))  # Ranks generate to different lengths.
            return super().evaluation_loop(dataloader, *args, **kwargs)

    def _gather_untrimmed(self, tensors: Any) -> Any:
        """Seq2SeqTrainer trims nothing, so a short batch's loss counts as a full one's does."""
        is_loss, self._is_loss_next = self._is_loss_next, False
        if self.accelerator.deal().is_filler and not is_loss:
            tensors = batches.map_tensors(lambda rows: rows[:0], tensors)
        return self.accelerator.gather(tensors)

    def _weighted_prediction_step(
        self,
        prediction_step: Callable[..., Any],
        model: nn.Module,
        inputs: Any,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Any, Any, Any]:
        """Its loss is that of the whole round."""
        if self._is_unchecked:
            self._is_unchecked = False
            self._require_split(inputs)
        (share,) = self._shares([inputs], [self.accelerator.deal()])

        def predicted(model: nn.Module, batch: tuple[Any, Share]) -> Any:
            compute = functools.partial(
                prediction_step, model, copy.copy(batch[0]), *args, **kwargs
            )
            return self.accelerator.reported(batch[1], compute)

        with self.accelerator.running(share), self._with_local_counts():
            # No graph stands for generating, and tensor ranks can do it on the gathered weights.
            generates = getattr(self.args, "predict_with_generate", False)
            if self.step is not None and self._is_split and not generates:
                (loss, logits, labels), report = self.step.predict(
                    predicted, microbatches=[(self._prepare_input(inputs), share)]
                )
                self._pass_on(report, [1])
            else:
                loss, logits, labels = prediction_step(model, inputs, *args, **kwargs)
        self._is_loss_next = loss is not None
        if loss is not None:
            loss = self._sum_over_data_ranks(share.of(loss.reshape(())))
        return loss, logits, labels
