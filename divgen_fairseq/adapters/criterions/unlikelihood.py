"""`unlikelihood_cross_entropy`: cross-entropy plus alpha times token-level unlikelihood."""

from dataclasses import dataclass, field
from typing import Any

from fairseq.criterions import register_criterion
from torch import Tensor

from divgen_fairseq.adapters.criterions.base import DivgenCriterion, DivgenCriterionConfig
from divgen_fairseq.adapters.logged_metrics import LoggedMean
from divgen_fairseq.adapters.options import check_number
from divgen_fairseq.losses.logit_loss import LogitLoss
from divgen_fairseq.losses.unlikelihood import UnlikelihoodLoss


@dataclass
class UnlikelihoodConfig(DivgenCriterionConfig):
    unlikelihood_alpha: float = field(
        default=1.0,
        metadata={"help": "weight of the penalty on the probability of earlier target tokens; 0 is off"},
    )


@register_criterion("unlikelihood_cross_entropy", dataclass=UnlikelihoodConfig)
class UnlikelihoodCriterion(DivgenCriterion):
    """Adds `UnlikelihoodLoss` to the cross-entropy."""

    logged_metrics = (LoggedMean("unlikelihood_loss", "ntokens", digits=4),)

    def __init__(self, cfg: UnlikelihoodConfig, task: Any) -> None:
        super().__init__(cfg, task)
        self.alpha = check_number("--unlikelihood-alpha", cfg.unlikelihood_alpha)

    def build_extra_losses(self, target: Tensor) -> list[LogitLoss]:
        return [UnlikelihoodLoss(target, self.padding_idx, self.alpha)] if self.alpha else []
