"""The options that `divgen score`, `divgen compare` and `divgen detect` share."""

import argparse
import dataclasses
from typing import Any


class _LazyMetricHelp:
    """The help text that lists the registered metrics. It imports them, and numpy, only when printed."""

    def __str__(self) -> str:
        from divgen_fairseq.metrics.registry import list_metrics

        metrics = list_metrics()
        names = ", ".join(metric.name for metric in metrics)
        excluded_names = ", ".join(metric.name for metric in metrics if not metric.is_default)
        return f"{names}; or all, for every metric that the input allows except {excluded_names}"


def add_scoring_arguments(parser: argparse.ArgumentParser, default_metrics: str) -> None:
    """Add the options for the test set, the input formats and the metrics.

    Args:
        parser: The subcommand's parser.
        default_metrics: The description of the default of --metrics, for the help.
    """
    group = parser.add_argument_group("test set")
    group.add_argument(
        "--ref",
        "-r",
        nargs="+",
        action="extend",
        metavar="REF",
        help="reference files, with one line per hypothesis; they replace a log's T- lines",
    )
    group.add_argument(
        "--dialogues",
        metavar="PATH",
        help="a prepared data directory, or a file with each line's dialogue id",
    )
    group.add_argument("--split", help="the split of that directory (default: test)")
    add_partial_argument(group)
    add_column_arguments(parser, has_references=True)
    group = parser.add_argument_group("metrics")
    metrics_action = group.add_argument(
        "--metrics",
        "-m",
        nargs="+",
        action="extend",
        metavar="NAME",
    )
    # add_argument formats the help to validate it, which would import the metrics, so set it afterwards.
    vars(metrics_action).update(
        help=f"%(metric_help)s (default: {default_metrics})", metric_help=_LazyMetricHelp()
    )
    group.add_argument(
        "--tokenize",
        metavar="NAME",
        help="a sacrebleu tokenizer, such as 13a, intl, char, or none to split at spaces (default: none "
        "for tokenized text, 13a or intl for raw text, ja-mecab, zh or char for scripts without spaces)",
    )
    add_keep_markers_argument(group)
    group.add_argument("--lowercase", action="store_true", help="ignore letter case")
    group.add_argument(
        "--dist-denominator", choices=("ngrams", "words"), help="the denominator of DIST (default: ngrams)"
    )
    group.add_argument(
        "--ead-vocab-size", type=int, metavar="V", help="EAD's vocabulary size (default: 30522)"
    )


def add_hypotheses_argument(parser: argparse.ArgumentParser) -> None:
    """Add the optional positional argument HYP to `parser`."""
    parser.add_argument(
        "hypotheses",
        metavar="HYP",
        nargs="?",
        help="plain text, CSV, TSV, JSON, JSON Lines, or a log of fairseq-generate or fairseq-interactive; "
        "may be gzipped; - is standard input",
    )


def add_source_argument(parser: argparse.ArgumentParser) -> None:
    """Add --source, for loop detection, to `parser`."""
    parser.add_argument(
        "--source",
        metavar="SRC",
        help="one source per hypothesis, whose own repetition loop detection discounts (default: from a log)",
    )


def add_partial_argument(parser: argparse._ActionsContainer) -> None:
    """Add --partial to `parser`."""
    parser.add_argument(
        "--partial", action="store_true", help="if an output is incomplete, score the lines that it has"
    )


def add_keep_markers_argument(parser: argparse._ActionsContainer) -> None:
    """Add --keep-markers to `parser`."""
    parser.add_argument(
        "--keep-markers", action="store_true", help="do not merge WordPiece or byte-level BPE tokens"
    )


def add_column_arguments(parser: argparse.ArgumentParser, has_references: bool) -> None:
    """Add the options for tables and JSON.

    Args:
        parser: The subcommand's parser.
        has_references: Whether to add --ref-column.
    """
    group = parser.add_argument_group("CSV, TSV, JSON and JSON Lines files")
    group.add_argument(
        "--hyp-column",
        metavar="COLUMN",
        help="the hypotheses' column: a name, or a number from 1 (default: the only text column)",
    )
    if has_references:
        group.add_argument(
            "--ref-column",
            action="append",
            metavar="COLUMN",
            help="the references' column, in --ref or else in the hypothesis file; may be repeated",
        )
    group.add_argument(
        "--source-column",
        metavar="COLUMN",
        help="the sources' column, in --source or else in the hypothesis file",
    )
    group.add_argument(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether the first row of a CSV or TSV file contains column names (default: detected)",
    )
    group.add_argument(
        "--plain-text", action="store_true", help="read each line as one segment, even in a table or JSON"
    )


def build_config[T](config_class: type[T], args: argparse.Namespace, **extra_fields: Any) -> T:
    """Build a dataclass from the flags that have the names of its fields.

    Args:
        config_class: The dataclass.
        args: The parsed arguments. A field whose flag is missing or None keeps its default.
        **extra_fields: The values of the fields that are not flags.
    """
    fields = dataclasses.fields(config_class)  # type: ignore[arg-type]
    flags = {field.name: getattr(args, field.name, None) for field in fields}
    return config_class(**{name: value for name, value in flags.items() if value is not None}, **extra_fields)


def parse_metric_names(args: argparse.Namespace) -> list[str] | None:
    """Return the names in `args.metrics`, split at commas and whitespace, or None if there are none."""
    return " ".join(args.metrics or ()).replace(",", " ").split() or None
