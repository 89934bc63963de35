"""`rrm_cross_entropy`: cross-entropy plus alpha times the RRM term, with or without ITF weights."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fairseq.criterions import register_criterion
from fairseq.dataclass import ChoiceEnum
from torch import Tensor

from divgen_fairseq.adapters.criterions.base import DivgenCriterion, DivgenCriterionConfig
from divgen_fairseq.adapters.criterions.model_output import ModelOutput
from divgen_fairseq.adapters.criterions.token_counts import count_split_tokens
from divgen_fairseq.adapters.logged_metrics import LoggedMean
from divgen_fairseq.adapters.models.base import DivgenModel
from divgen_fairseq.adapters.options import check_number
from divgen_fairseq.errors import InputError
from divgen_fairseq.losses import rrm_term
from divgen_fairseq.losses.rrm import DISTANCES, center_embedding


@dataclass
class RRMConfig(DivgenCriterionConfig):
    rrm_alpha: float = field(default=0.3, metadata={"help": "weight of the RRM term; 0 trains the baseline"})
    rrm_distance: ChoiceEnum(list(DISTANCES)) = field(  # type: ignore[valid-type]
        default="cosine",
        metadata={"help": "distance between the sum of the source embeddings and the predicted sum"},
    )
    rrm_source: ChoiceEnum(["full", "part", "divide"]) = field(  # type: ignore[valid-type]
        default="full",
        metadata={
            "help": "for transfertransfo, the tokens whose embedding sum is predicted: persona, history and "
            "last turn together (full), only the last turn (part), or each with a separate head (divide)"
        },
    )
    rrm_center: bool = field(
        default=False, metadata={"help": "subtract the mean source embedding before comparing the sums"}
    )


@register_criterion("rrm_cross_entropy", dataclass=RRMConfig)
class RRMCriterion(DivgenCriterion):
    """Adds `rrm_term` to the cross-entropy. The model must have an RRM head."""

    logged_metrics = (LoggedMean("rrm_loss", "nsentences", digits=4),)
    supports_static_step = True

    def __init__(self, cfg: RRMConfig, task: Any) -> None:
        super().__init__(cfg, task)
        if not getattr(task, "has_rrm_head", False):
            raise InputError(
                "--criterion rrm_cross_entropy needs a model with the RRM head: use --arch rrm_transformer "
                "(it takes the flags of transformer), rrm_transformer_iwslt_de_en or "
                "local_joint_attention_iwslt_de_en"
            )
        self.alpha = check_number("--rrm-alpha", cfg.rrm_alpha)
        self.distance = str(cfg.rrm_distance)
        self.centers_embedding = cfg.rrm_center
        task.state.add_factory(
            "rrm_source_counts", partial(count_split_tokens, task, cfg.train_subset, "source")
        )
        self._source_counts: Tensor | None = None  # on the model's device, so that no step copies it

    def get_source_embedding_weight(self, model: DivgenModel) -> Tensor:
        """Return the embeddings that the RRM term sums, [source_vocab_size, embedding_size].

        Args:
            model: The model. Its source embeddings are centered if `--rrm-center` is set.
        """
        weight = model.source_embedding_weight
        if not self.centers_embedding:
            return weight
        if self._source_counts is None:
            self._source_counts = self.task.state.rrm_source_counts.to(weight.device)
        return center_embedding(weight, self._source_counts)

    def compute_batch_loss(self, sample: dict, output: ModelOutput) -> tuple[Tensor, dict]:
        model = output.model
        loss, logging_output = super().compute_batch_loss(sample, output)
        if not self.alpha and model.training:
            # Skip the term for speed, but give the head a zero gradient: distributed training rejects unused
            # parameters.
            zero = sum(0 * parameter.flatten()[0] for parameter in model.rrm_head.parameters())
            return loss + zero, logging_output
        embedding_weight = self.get_source_embedding_weight(model)
        compute_rrm_term = output.dense_losses.rrm_term if output.dense_losses else rrm_term
        rrm_loss = sum(
            compute_rrm_term(
                output.features,
                head,
                embedding_weight,
                source,
                output.target,
                pad=self.padding_idx,
                distance=self.distance,
                sentence_weights=sentence_weights,
            )
            for head, source, sentence_weights in model.get_rrm_inputs(sample["net_input"])
        )
        return loss + self.alpha * rrm_loss, {**logging_output, "rrm_loss": rrm_loss}
