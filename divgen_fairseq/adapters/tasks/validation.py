"""`--eval-metrics`: corpus-level metrics of decoded validation text, independent of batching and sharding."""

from dataclasses import dataclass, field
from functools import partial
from typing import Optional

import torch.distributed
from fairseq.dataclass import FairseqDataclass
from fairseq.logging import metrics
from fairseq.logging.meters import MetersDict

from divgen_fairseq.metrics import Settings, score
from divgen_fairseq.metrics.errors import rename_flags
from divgen_fairseq.tokenization.markers import merge_subwords

# Maps a sentence id to its hypothesis and reference. A rank without a batch repeats an earlier one, and the
# ids prevent counting those sentences twice.
DecodedPairs = dict[int, tuple[str, str]]
_FLAGS = {"metrics": "--eval-metrics", "tokenize": "--eval-tokenize"}


@dataclass
class ValidationConfig(FairseqDataclass):
    eval_metrics: Optional[str] = field(
        default=None,
        metadata={
            "help": "decode at validation with --eval-bleu-args, and log these comma-separated metrics "
            "of divgen score (with no value: bleu,repeat,dist-1,dist-2,length)",
            "argparse_const": "bleu,repeat,dist-1,dist-2,length",
        },
    )
    eval_tokenize: Optional[str] = field(
        default=None,
        metadata={"help": "sacrebleu's tokenizer for --eval-metrics (default: chosen from the references)"},
    )
    eval_lowercase: bool = field(default=False, metadata={"help": "ignore letter case in --eval-metrics"})


class ValidationMetrics:
    """Collects decoded sentences from all ranks, and logs their metrics.

    Args:
        cfg: The metric names and tokenization options. Invalid ones raise `InputError` here, before training.
    """

    def __init__(self, cfg: ValidationConfig) -> None:
        self._settings = Settings(cfg.eval_tokenize, cfg.eval_lowercase, tokenizer_from_references=True)
        self._pending_pairs: DecodedPairs = {}
        names = (cfg.eval_metrics or "").replace(",", " ").split()
        with rename_flags(**_FLAGS):
            self.names = list(score(["a"], ["a"], names, settings=self._settings))

    def add_batch(self, pairs: DecodedPairs) -> None:
        """Gather one batch from every rank. Logging outputs cannot carry text, since the trainer sums them.

        Args:
            pairs: This rank's sentences. Every rank must call this method once in each step.
        """
        rank_results = [pairs]
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            rank_results *= torch.distributed.get_world_size()
            torch.distributed.all_gather_object(rank_results, pairs)
        for rank_pairs in rank_results:
            self._pending_pairs.update(rank_pairs)

    def log_metrics(self) -> None:
        """Pass the sentences gathered since the last call to fairseq's active meters."""
        pairs, self._pending_pairs = self._pending_pairs, {}
        if pairs:
            for name in self.names:
                metrics.log_custom(partial(_CorpusMetricMeter, name, self._settings), name, pairs)


class _CorpusMetricMeter(MetersDict._DerivedMeter):
    """A derived meter, because fairseq omits those from checkpoints and could not load a custom class."""

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(self._compute_score)
        self._name, self._settings = name, settings
        self._pairs: DecodedPairs = {}

    def update(self, pairs: DecodedPairs) -> None:
        self._pairs.update(pairs)

    def _compute_score(self, meters: MetersDict) -> float:
        hypotheses, references = zip(*self._pairs.values(), strict=True)
        merged_hypotheses = merge_subwords(hypotheses, references)
        with rename_flags(**_FLAGS):
            scores = score(merged_hypotheses, references, [self._name], settings=self._settings)
        return round(scores[self._name].score, 4)
