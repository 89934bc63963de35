"""The fairseq scorers --scoring repeat, distinct and divgen, which use the metrics of `divgen score`."""

import logging
from dataclasses import dataclass, field
from typing import Optional

from fairseq.dataclass import FairseqDataclass
from fairseq.scoring import BaseScorer, register_scorer

from divgen_fairseq.evaluation.references import list_unknown_word_warnings
from divgen_fairseq.metrics import Score, Settings, score
from divgen_fairseq.metrics.errors import rename_flags
from divgen_fairseq.metrics.tokenizers import select_tokenizer
from divgen_fairseq.tokenization.markers import merge_subwords

logger = logging.getLogger(__name__)

# Errors must not suggest --tokenize, which fairseq would parse as an abbreviation of its own --tokenizer.
_TOKENIZE_FLAG = "--scoring-tokenize"


@dataclass
class ScorerConfig(FairseqDataclass):
    """The options of the plugin's scorers."""

    scoring_tokenize: Optional[str] = field(
        default=None,
        metadata={"help": "a sacrebleu tokenizer, such as 13a or none (default: detected from the text)"},
    )
    scoring_lowercase: bool = field(default=False, metadata={"help": "ignore letter case when scoring"})


class MetricScorer(BaseScorer):
    """A scorer that prints all of `metric_names`. Its `score` method returns the first.

    Args:
        cfg: The scoring options.
    """

    metric_names: tuple[str, ...]

    def __init__(self, cfg: ScorerConfig) -> None:
        super().__init__(cfg)
        self.settings = Settings(tokenize=cfg.scoring_tokenize, lowercase=cfg.scoring_lowercase)
        with rename_flags(tokenize=_TOKENIZE_FLAG):
            select_tokenizer(self.settings.tokenize, [])  # Reject an invalid name before decoding starts.

    def compute_scores(self) -> dict[str, Score]:
        """Score the hypotheses that were added so far."""
        hypotheses = merge_subwords(self.pred, self.ref)
        with rename_flags(tokenize=_TOKENIZE_FLAG):
            return score(hypotheses, self.ref, self.metric_names, settings=self.settings)

    def score(self) -> float:
        return self.compute_scores()[self.metric_names[0]].score

    def result_string(self) -> str:
        for warning in list_unknown_word_warnings([self.ref]):
            logger.warning(warning)
        results = self.compute_scores()
        values = ", ".join(f"{name} = {result.score:.4f}" for name, result in results.items())
        signatures = " ".join(result.signature for result in results.values())
        return f"{values} ({len(self.pred)} lines; {signatures})"


@register_scorer("repeat", dataclass=ScorerConfig)
class RepeatScorer(MetricScorer):
    metric_names = ("repeat", "length")


@register_scorer("distinct", dataclass=ScorerConfig)
class DistinctScorer(MetricScorer):
    metric_names = ("dist-1", "dist-2", "length")


@register_scorer("divgen", dataclass=ScorerConfig)
class DivgenScorer(MetricScorer):
    metric_names = ("bleu", "repeat", "dist-1", "dist-2", "length")
