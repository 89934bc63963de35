"""The registry of metrics, shared by `divgen score`, `divgen compare`, --eval-metrics and the Python API."""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

from divgen_fairseq.metrics.corpus import Corpus, Tokenization
from divgen_fairseq.metrics.errors import OptionError
from divgen_fairseq.metrics.statistics import SegmentStatistics

# Increment this whenever a metric's value can change for the same input and settings.
VERSION = "divgen:1"
# The orders of the metrics named NAME-N.
NGRAM_ORDERS = range(1, 6)


@dataclass(frozen=True)
class Metric:
    """The definition of a metric, for `register_metric`.

    Args:
        name: The lowercase name that --metrics accepts.
        compute_statistics: Maps a corpus to its per-segment statistics, which also hold the score function.
        signature_template: The settings that affect the score, for `str.format`. The fields are `tok` (the
            tokenizer's signature), `settings` (a `Settings`), `sacrebleu` (its version) and `source` (whether
            there are sources).
        tokenization: The property of `Text` that the metric reads, which `score` frees after its last use.
        needs_references: Whether the metric reads `Corpus.references`.
        needs_dialogues: Whether the metric reads `Corpus.dialogues`.
        needs_nbest: Whether the metric reads `Corpus.nbest`.
        is_default: Whether `--metrics all` includes the metric.
        reports_nfc: Whether the signature records that Unicode NFC changed the text. Set it if the metric's
            upstream implementation does not normalize.
        decimals: The number of decimal places in the tables of `divgen compare`.
        sort_key: The metric's position in the default output. Ties are in registration order.
        check_dependencies: Raises `InputError` if a required program is missing. Runs before any scoring.
    """

    name: str
    compute_statistics: Callable[[Corpus], SegmentStatistics]
    _: KW_ONLY
    signature_template: str = "tok:{tok}"
    tokenization: Tokenization = "words"
    needs_references: bool = False
    needs_dialogues: bool = False
    needs_nbest: bool = False
    is_default: bool = True
    reports_nfc: bool = False
    decimals: int = 3
    sort_key: int = 100
    check_dependencies: Callable[[], object] | None = None

    def format_signature(self, corpus: Corpus) -> str:
        """Return the metric's name and every setting that affects its score on `corpus`."""
        settings = corpus.settings
        parts = [self.name]
        if self.needs_references:
            parts.append(f"nrefs:{len(corpus.references)}")
        if self.needs_nbest and corpus.nbest:
            parts.append(f"nbest:{corpus.nbest.list_sizes.max()}")
        parts.append("case:lc" if settings.lowercase else "case:mixed")
        fields = {"tok": corpus.hypothesis.tokenizer.signature, "settings": settings}
        fields["source"] = "yes" if corpus.sources else "no"
        if "{sacrebleu}" in self.signature_template:
            import sacrebleu

            fields["sacrebleu"] = sacrebleu.__version__
        parts.append(self.signature_template.format(**fields))
        if corpus.marker_schemes:
            parts.append(f"merge:{'+'.join(corpus.marker_schemes)}")
        if corpus.is_changed_by_nfc and self.reports_nfc:
            parts.append("unicode:nfc")
        return "|".join([*parts, VERSION])

    def describe_missing_input(self, corpus: Corpus) -> str | None:
        """Return the required input that is missing from `corpus` and how to pass it, or None."""
        if self.needs_references and not corpus.references:
            return "references: pass --ref, or a fairseq-generate log with T- lines"
        if self.needs_dialogues and corpus.dialogues is None:
            return "dialogue boundaries: pass --dialogues"
        if self.needs_nbest and corpus.nbest is None:
            return "several hypotheses per input in every output: pass a log decoded with --nbest 2 or more"
        return None


METRICS: dict[str, Metric] = {}


def register_metric(metric: Metric) -> None:
    """Add `metric` to the registry.

    Raises:
        ValueError: If its name is already in use, or --metrics could not parse it.
    """
    name = metric.name
    if name in METRICS or name == "all":
        raise ValueError(f"the metric name {name!r} is already in use.")
    if name.lower().replace(",", " ").split() != [name]:
        raise ValueError(f"the metric name {name!r} must be lowercase, without commas or whitespace.")
    METRICS[name] = metric


def import_metric_modules() -> None:
    """Import every module of `divgen_fairseq.metrics`, which registers their metrics."""
    package = importlib.import_module("divgen_fairseq.metrics")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")


def list_metrics() -> list[Metric]:
    """Return all registered metrics in output order."""
    return sorted(METRICS.values(), key=lambda metric: metric.sort_key)


def select_metrics(names: Sequence[str] | None, corpus: Corpus) -> list[Metric]:
    """Look up metrics by name, and check that they can be computed.

    Args:
        names: Case-insensitive names. "all", or None, selects the default metrics that `corpus` allows.
        corpus: The corpus to be scored.

    Returns:
        The metrics in the order of `names`, without duplicates.
    """
    metrics: list[Metric] = []
    for name in map(str.lower, ["all"] if names is None else names):
        if name == "all":
            metrics += [
                metric
                for metric in list_metrics()
                if metric.is_default and not metric.describe_missing_input(corpus)
            ]
        elif name not in METRICS:
            raise OptionError(
                "metrics",
                "{flag}: there is no metric {name!r}. Choose from all, {choices}.",
                {"name": name, "choices": ", ".join(metric.name for metric in list_metrics())},
            )
        elif missing_input := METRICS[name].describe_missing_input(corpus):
            raise OptionError(
                "metrics", "{flag}: {name} needs {input}.", {"name": name, "input": missing_input}
            )
        else:
            metrics.append(METRICS[name])
    metrics = list(dict.fromkeys(metrics))
    for metric in metrics:
        if metric.check_dependencies:
            metric.check_dependencies()
    return metrics
