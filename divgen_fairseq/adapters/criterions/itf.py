"""`itf_cross_entropy`: label-smoothed cross-entropy with each token weighted by count ** -lambda."""

from dataclasses import dataclass, field

from fairseq.criterions import register_criterion

from divgen_fairseq.adapters.criterions.base import DivgenCriterion, DivgenCriterionConfig


@dataclass
class ITFConfig(DivgenCriterionConfig):
    itf_lambda: float = field(
        default=0.4, metadata={"help": "weight each target token by its training count ** -lambda; 0 is off"}
    )


@register_criterion("itf_cross_entropy", dataclass=ITFConfig)
class ITFCriterion(DivgenCriterion):
    """The base criterion, with inverse token frequency weights enabled by default."""

    supports_static_step = True
