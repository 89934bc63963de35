"""The base class of the plugin's criteria: chunked label-smoothed cross-entropy with optional ITF weights."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from fairseq.criterions.label_smoothed_cross_entropy import (
    LabelSmoothedCrossEntropyCriterion,
    LabelSmoothedCrossEntropyCriterionConfig,
)
from fairseq.dataclass import ChoiceEnum
from fairseq.models import MODEL_REGISTRY
from omegaconf import II
from torch import Tensor, nn

from divgen_fairseq.adapters.criterions.model_output import ModelOutput, run_model
from divgen_fairseq.adapters.criterions.static_step import TRAINING_STEPS, StaticStep
from divgen_fairseq.adapters.criterions.token_counts import count_split_tokens
from divgen_fairseq.adapters.logged_metrics import LoggedMetric
from divgen_fairseq.adapters.models.base import DivgenModel
from divgen_fairseq.adapters.options import check_number
from divgen_fairseq.errors import InputError
from divgen_fairseq.kernels.allocator import keep_freed_memory, limit_kernel_caches
from divgen_fairseq.losses import cross_entropy, itf_weights
from divgen_fairseq.losses.logit_loss import LogitLoss


@dataclass
class DivgenCriterionConfig(LabelSmoothedCrossEntropyCriterionConfig):
    itf_lambda: float = field(
        default=0.0, metadata={"help": "also weight the target tokens as itf_cross_entropy does; 0 is off"}
    )
    training_step: ChoiceEnum(TRAINING_STEPS) = field(  # type: ignore[valid-type]
        default="packed",
        metadata={
            "help": "packed skips padding; static keeps it, and never synchronizes with a GPU; compiled is "
            "static under torch.compile; *_graph also replays CUDA graphs. None has run on a GPU"
        },
    )
    train_subset: str = II("dataset.train_subset")


class DivgenCriterion(LabelSmoothedCrossEntropyCriterion):
    """Label-smoothed cross-entropy, to which a subclass adds its own terms.

    Override `build_extra_losses` for a term on the logits, or `compute_batch_loss` for any other term. Every
    parameter must get a gradient in every configuration, or distributed training fails. `divgen export`
    removes the configuration of every subclass from a checkpoint.

    Args:
        cfg: The criterion's configuration, stored as `self.cfg`.
        task: The fairseq task.

    Attributes:
        logged_metrics: How to aggregate the keys that the subclass adds to the logging output.
        supports_static_step: Whether `compute_batch_loss` uses `output.dense_losses`, with no host
            synchronization. It is not inherited.
    """

    logged_metrics: tuple[LoggedMetric, ...] = ()
    supports_static_step = False

    def __init__(self, cfg: DivgenCriterionConfig, task: Any) -> None:
        check_number("--label-smoothing", cfg.label_smoothing, below=1)
        check_number("--ignore-prefix-size", cfg.ignore_prefix_size)
        super().__init__(
            task, cfg.sentence_avg, cfg.label_smoothing, cfg.ignore_prefix_size, cfg.report_accuracy
        )
        self.cfg: Any = cfg
        # With a larger exponent, the weights of a large corpus exceed the range of fp32.
        self.itf_lambda = check_number("--itf-lambda", cfg.itf_lambda, below=4)
        # Count lazily, since no split is loaded yet. Checkpoints store the task's state, so validating a
        # checkpoint needs no training data.
        task.state.add_factory("itf_target_counts", partial(count_split_tokens, task, cfg.train_subset))
        self._class_weights: Tensor | None = None  # not a buffer, which --fp16 would round
        self._training_step = str(cfg.training_step)
        if self._training_step != "packed" and not vars(type(self)).get("supports_static_step"):
            raise InputError(
                f"--training-step {self._training_step} needs a loss with static shapes. Use --criterion "
                "itf_cross_entropy or rrm_cross_entropy, or remove --training-step."
            )
        self._static_steps: dict[nn.Module, StaticStep] = {}
        keep_freed_memory()

    def forward(self, model: nn.Module, sample: dict) -> tuple[Tensor, Tensor | int, dict]:
        if self._training_step != "packed" and model.training and torch.is_grad_enabled():
            if model not in self._static_steps:
                self._static_steps[model] = StaticStep(self._training_step, model, self.compute_batch_loss)
            loss, logging_output = self._static_steps[model](sample)
        else:
            limit_kernel_caches(sum(map(Tensor.numel, model.parameters())), sample["ntokens"])
            loss, logging_output = run_model(model, sample, partial(self.compute_batch_loss, sample))
        logging_output = {
            key: value.detach() if isinstance(value, Tensor) else value
            for key, value in logging_output.items()
        }
        return loss, logging_output["sample_size"], {**logging_output, "loss": loss.detach().clone()}

    def build_extra_losses(self, target: Tensor) -> list[LogitLoss]:
        """Return the losses on the logits to add to the cross-entropy. Their metrics are added to the log.

        Args:
            target: [batch_size, target_length]. The batch's target, without `--ignore-prefix-size` tokens.
        """
        return []

    def compute_batch_loss(self, sample: dict, output: ModelOutput) -> tuple[Tensor, dict]:
        """Compute the loss of one batch, inside the model's forward call.

        Args:
            sample: The batch.
            output: The model's output, before the projection onto the vocabulary.

        Returns:
            The scalar loss summed over the batch, and the logging output, which includes "sample_size".
        """
        target = output.target[:, self.ignore_prefix_size :]
        class_weights = self._get_class_weights(target)
        compute_cross_entropy = (
            output.dense_losses.cross_entropy
            if output.dense_losses
            else partial(cross_entropy, extra_losses=self.build_extra_losses(target))
        )
        result = compute_cross_entropy(
            output.states[:, self.ignore_prefix_size :],
            output.weight,
            output.bias,
            target,
            pad=self.padding_idx,
            label_smoothing=self.eps,
            class_weights=class_weights,
            count_correct=self.report_accuracy,
        )
        logging_output = {"nll_loss": result.nll, "ntokens": sample["ntokens"], "nsentences": len(target)}
        if self.sentence_avg:
            logging_output["sample_size"] = len(target)
        else:
            logging_output["sample_size"] = sample["ntokens"] if class_weights is None else result.weight
        logging_output.update(result.extra_metrics)
        if self.report_accuracy:
            logging_output.update(n_correct=result.correct, total=(target != self.padding_idx).sum())
        if isinstance(output.model, DivgenModel):
            return output.model.add_auxiliary_loss(result.loss, logging_output, output.extra)
        return result.loss, logging_output

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[dict]) -> None:
        """Also aggregate the `logged_metrics` of the model and of the criterion."""
        super().reduce_metrics(logging_outputs)
        # fairseq does not pass the model, so try every model's metrics. Each skips a key that is absent.
        model_metrics = [
            metric
            for model_class in MODEL_REGISTRY.values()
            if issubclass(model_class, DivgenModel)
            for metric in model_class.logged_metrics
        ]
        for metric in dict.fromkeys([*model_metrics, *cls.logged_metrics]):
            metric.reduce_metrics(logging_outputs)

    def _get_class_weights(self, target: Tensor) -> Tensor | None:
        if self.itf_lambda and self._class_weights is None:
            class_weights = itf_weights(self.task.state.itf_target_counts, self.itf_lambda)
            self._class_weights = class_weights.to(target.device)
        return self._class_weights
