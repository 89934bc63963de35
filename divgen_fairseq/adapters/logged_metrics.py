"""Declarations of how a key of fairseq's logging outputs is aggregated over batches."""

from typing import NamedTuple

from fairseq.logging import metrics


class LoggedMean(NamedTuple):
    """The sum of one key of the logging outputs divided by the sum of another.

    Attributes:
        key: Key of the numerator, and the name of the logged metric.
        denominator_key: Key of the denominator, such as "ntokens" or "nsentences".
        digits: Number of decimal places to display.
    """

    key: str
    denominator_key: str
    digits: int

    def reduce_metrics(self, logging_outputs: list[dict]) -> None:
        """Log the mean over `logging_outputs`. A term that was not computed is omitted, not logged as 0."""
        if any(self.key in output for output in logging_outputs):
            total = sum(output.get(self.key, 0) for output in logging_outputs)
            count = sum(output.get(self.denominator_key, 0) for output in logging_outputs)
            metrics.log_scalar(self.key, total / count, count, round=self.digits)


class LoggedSum(NamedTuple):
    """The sum of one key of the logging outputs.

    Attributes:
        key: Key to sum, and the name of the logged metric.
    """

    key: str

    def reduce_metrics(self, logging_outputs: list[dict]) -> None:
        """Log the sum over `logging_outputs`, if any of them contains the key."""
        if any(self.key in output for output in logging_outputs):
            metrics.log_scalar_sum(self.key, sum(output.get(self.key, 0) for output in logging_outputs))


type LoggedMetric = LoggedMean | LoggedSum
