"""The ITF loss in transformers' `Trainer`.

`Trainer` gives a `compute_loss_func` the logits and unshifted labels of one batch, and the token count of the
whole update as `num_items_in_batch`. The summed weights of an update depend on batches that the function has
not seen yet, so `ITFTrainerMixin` computes them and passes them in that argument.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from divgen_fairseq.errors import InputError
from divgen_fairseq.losses import cross_entropy, itf_weights

IGNORE_INDEX = -100


@dataclass(frozen=True, eq=False)
class ITFLoss:
    """A `compute_loss_func`, as `build_itf_loss` returns it.

    Attributes:
        class_weights: [vocab_size], with a mean of 1 over the training targets.
        is_causal: Whether the logits at position t predict the label at t + 1.
        label_smoothing: The probability mass that is divided among the non-target classes.
    """

    class_weights: Tensor
    is_causal: bool
    label_smoothing: float

    def __call__(
        self,
        outputs: Mapping[str, Any],
        labels: Tensor | None,
        num_items_in_batch: Tensor | float | None = None,
    ) -> Tensor:
        """Return one batch's scalar contribution to the loss of its update.

        Args:
            outputs: The model's output, with `logits` [batch_size, length, vocab_size].
            labels: [batch_size, length], unshifted. Positions with -100 are skipped.
            num_items_in_batch: The divisor for the whole update. None selects this batch's summed weights.
        """
        logits = outputs["logits"]
        if labels is None:
            raise InputError("the batch has no labels. Add them in the dataset or in the data collator.")
        if logits.shape[:-1] != labels.shape:
            raise InputError(
                f"labels {list(labels.shape)} do not match logits {list(logits.shape)}. Pass one label per "
                "position. An encoder-decoder needs ITFTrainerMixin, or decoder_input_ids in each batch."
            )
        result = cross_entropy(
            logits,
            None,
            None,
            _build_targets(labels, self.is_causal).to(logits.device),
            pad=IGNORE_INDEX,
            label_smoothing=self.label_smoothing,
            class_weights=self.class_weights.to(logits.device),
        )
        divisor = result.weight if num_items_in_batch is None else torch.as_tensor(num_items_in_batch)
        # Under DataParallel the divisor has one row per GPU, while `logits` cover all GPUs.
        divisor = divisor.sum().to(logits.device)
        return result.loss / divisor.where(divisor > 0, 1)  # an update may have no targets


def build_itf_loss(
    model: Any, labels: Iterable[Sequence[int] | Tensor], exponent: float = 0.4, label_smoothing: float = 0.0
) -> ITFLoss:
    """Count the training targets, and return the ITF loss for `Trainer(compute_loss_func=...)`.

    With `ITFTrainerMixin`, an update's loss is divided by its summed weights, as in the paper. A stock
    `Trainer` divides by its token count, which approximates that sum because the weights average 1. Neither
    depends on `gradient_accumulation_steps`. The model's auxiliary losses, such as a router's, are not added,
    and sequences must not be split across ranks.

    Args:
        model: A decoder-only or encoder-decoder transformers model with a language modeling head.
        labels: The labels [length] of each training example, with -100 at the positions to skip. For a
            decoder-only model they are aligned with `input_ids`, so the first is not a target.
        exponent: The paper's lambda. 0 gives plain cross-entropy.
        label_smoothing: As in `cross_entropy`. `Trainer` does not apply its `label_smoothing_factor`.
    """
    if not 0 <= exponent < math.inf:
        raise InputError(f"exponent must be a finite number of at least 0, but is {exponent}.")
    if not 0 <= label_smoothing < 1:
        raise InputError(f"label_smoothing must be at least 0 and below 1, but is {label_smoothing}.")
    if not model.can_generate():
        raise InputError(
            f"model is a {type(model).__name__}, which does not generate text. Load it with "
            "AutoModelForCausalLM or AutoModelForSeq2SeqLM."
        )
    is_causal = not model.config.is_encoder_decoder
    counts = _count_targets(labels, is_causal, model.get_output_embeddings().out_features)
    return ITFLoss(itf_weights(counts, exponent), is_causal, label_smoothing)


class ITFTrainerMixin:
    """Makes a `Trainer` divide the ITF loss by the summed weights of each update, across ranks.

    List it before any trainer class: `class ITFTrainer(ITFTrainerMixin, Seq2SeqTrainer)`. It also supplies
    an encoder-decoder's `decoder_input_ids`, which the model cannot derive once `Trainer` removes `labels`.
    """

    accelerator: Any
    args: Any
    compute_loss_func: ITFLoss

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not isinstance(self.compute_loss_func, ITFLoss):
            raise InputError("ITFTrainerMixin requires compute_loss_func=build_itf_loss(...).")
        if self.args.label_smoothing_factor:
            raise InputError(
                f"label_smoothing_factor={self.args.label_smoothing_factor} has no effect with a "
                "compute_loss_func. Pass the value as label_smoothing to build_itf_loss instead."
            )

    def compute_loss(self, model: Any, inputs: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Call `Trainer.compute_loss`, with `decoder_input_ids` added to `inputs` if the model needs them."""
        has_decoder_input = "decoder_input_ids" in inputs or "decoder_inputs_embeds" in inputs
        if not (self.compute_loss_func.is_causal or has_decoder_input) and "labels" in inputs:
            decoder_input_ids = _build_decoder_input_ids(
                self.accelerator.unwrap_model(model), inputs["labels"]
            )
            inputs = {**inputs, "decoder_input_ids": decoder_input_ids}
        return super().compute_loss(model, inputs, *args, **kwargs)  # type: ignore[misc]

    def _get_num_items_in_batch(self, batch_samples: list, device: torch.device) -> Tensor | None:
        """Return the summed weights of the targets in `batch_samples`, instead of their count."""
        if not batch_samples or "labels" not in batch_samples[0]:
            return None
        loss = self.compute_loss_func
        targets = torch.cat(
            [_build_targets(batch["labels"], loss.is_causal).flatten() for batch in batch_samples]
        )
        target_ids = _select_target_ids("labels", targets.cpu(), len(loss.class_weights))
        totals = torch.tensor([loss.class_weights[target_ids].sum(), len(target_ids)], device=device)
        if self.args.average_tokens_across_devices:
            totals = self.accelerator.reduce(totals, "sum")
        weight_sum, target_count = totals
        # Scaling the base class's count keeps its corrections for each kind of parallelism. It gets the
        # shifted labels, because it does not recognize every causal model: GPT-2, for example.
        item_count = super()._get_num_items_in_batch(  # type: ignore[misc]
            [{"labels": targets, "shift_labels": targets}], device
        )
        return item_count * weight_sum / target_count.clamp(min=1)


def _build_targets(labels: Tensor, is_causal: bool) -> Tensor:
    """Return the id that each position predicts, in the shape of `labels`. This avoids copying the logits."""
    return F.pad(labels[..., 1:], (0, 1), value=IGNORE_INDEX) if is_causal else labels


def _select_target_ids(name: str, targets: Tensor, vocab_size: int) -> Tensor:
    """Return the ids in `targets` other than -100. `name` is their parameter, for the error message."""
    target_ids = targets[targets != IGNORE_INDEX]
    if len(invalid_ids := target_ids[(target_ids < 0) | (target_ids >= vocab_size)]):
        raise InputError(
            f"{name} contains {int(invalid_ids[0])}, which is neither {IGNORE_INDEX} nor an id from 0 to "
            f"{vocab_size - 1}. Use the model's tokenizer, or call resize_token_embeddings."
        )
    return target_ids


def _count_targets(labels: Iterable[Sequence[int] | Tensor], is_causal: bool, vocab_size: int) -> Tensor:
    """Return how often each token is a target [vocab_size], reading one example of `labels` at a time."""
    counts = torch.zeros(vocab_size, dtype=torch.long)
    for index, example_labels in enumerate(labels):
        try:
            label_ids = torch.as_tensor(example_labels, dtype=torch.long, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            label_ids = None
        if label_ids is None or label_ids.dim() != 1:
            raise InputError(f"labels[{index}] is not a sequence of token ids. Pass each example's labels.")
        targets = _build_targets(label_ids, is_causal)
        target_ids = _select_target_ids(f"labels[{index}]", targets, vocab_size)
        counts.index_add_(0, target_ids, torch.ones_like(target_ids))
    if not counts.any():
        raise InputError("labels contains no targets. Pass the labels of the training split.")
    return counts


def _build_decoder_input_ids(model: Any, labels: Tensor) -> Tensor:
    """Return the decoder input [batch_size, length] that `model` would derive from `labels`."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels=labels)
    # Whisper and NLLB, among others, do not have that method.
    input_ids = F.pad(labels[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
    return input_ids.masked_fill(input_ids == IGNORE_INDEX, model.config.pad_token_id)
