"""The RRM paper's Tables 4 to 7, and the targets for a combination of methods."""

import json
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from divgen_fairseq.evaluation.selection import Constraint, select_system
from divgen_fairseq.report.mean_scores import Scores, read_mean_scores
from workflow.steps import Workflow

# Row names. The baseline has its best length for F1, or length alone could meet the targets.
BASELINE, HUMAN = "tuned-baseline", "people"
# Each maps column headers to metric names.
SENTENCE_COLUMNS = {f"{order}-gram": f"repeat-sentence-{order}" for order in range(1, 6)}
DIALOGUE_COLUMNS = {f"{order}-gram": f"repeat-dialog-{order}" for order in range(1, 6)}
QUALITY_COLUMNS = {
    "word ppl": "word-perplexity",
    "chain ppl": "chain-perplexity",
    "Hits@1": "hits@1",
    "F1": "f1",
}
TARGET_METRICS = ("repeat-sentence-1", "repeat-dialog-1", "repeat-dialog-3")
F1_TOLERANCE, LENGTH_TOLERANCE = 0.3, 0.1


class Row(NamedTuple):
    """A system's test logs, and its outputs of `divgen perplexity`, one per seed."""

    logs: list[Path]
    perplexity_paths: list[Path]


def build_scoring_flags(data: Path, split: str, *metrics: str) -> str:
    """Return the flags of `divgen compare` for `metrics` on `split` of the dataset `data`."""
    paths = f"--ref {data}/text/{split}.response --dialogues {data}/{split}.dialogue-ids"
    return f"{paths} --lowercase --metrics {' '.join(metrics)}"


def build_constraints(baseline_scores: Scores, human_scores: Scores) -> list[Constraint]:
    """Return the targets: at most the repetition in `human_scores`, at the length in `baseline_scores`."""
    margin = LENGTH_TOLERANCE * baseline_scores["length"]
    return [
        *(Constraint(metric, human_scores[metric], max_increase=0) for metric in TARGET_METRICS),
        Constraint("length", baseline_scores["length"], max_decrease=margin, max_increase=margin),
    ]


def select_combination(systems: dict[str, Scores]) -> str:
    """Return the candidate in `systems` that meets the most targets, and then has the highest F1."""
    candidates = {name: scores for name, scores in systems.items() if name not in (BASELINE, HUMAN)}
    constraints = build_constraints(systems[BASELINE], systems[HUMAN])
    return select_system(candidates, {"f1": "max"}, constraints, fallback="fewest_violations").system


def print_repeat_tables(table_number: int, systems: dict[str, Scores]) -> None:
    """Print a table of sentence-level Repeat and a table of dialogue-level Repeat.

    Args:
        table_number: The number of the first table in the paper.
        systems: The scores, by row name.
    """
    from tabulate import tabulate

    columns_by_level = {
        "sentence": {**SENTENCE_COLUMNS, **QUALITY_COLUMNS, "length": "length"},
        "dialogue": DIALOGUE_COLUMNS,
    }
    for offset, (level, columns) in enumerate(columns_by_level.items()):
        rows = [[name, *map(scores.get, columns.values())] for name, scores in systems.items()]
        table = tabulate(rows, ["", *columns], floatfmt=".3f", missingval="-")
        print(f"\nTable {table_number + offset}: Repeat in a {level}\n\n{table}")


def describe_constraint(constraint: Constraint, scores: Scores) -> str:
    """Describe one `constraint` of `build_constraints`, with the metric's value in `scores`."""
    value = scores[constraint.metric]
    if constraint.metric == "length":
        return f"length {value:.2f}, within {LENGTH_TOLERANCE:.0%} of {BASELINE}'s {constraint.reference:.2f}"
    return f"{constraint.metric} {value:.3f}, at most {HUMAN}'s {constraint.reference:.3f}"


def print_target_checks(scores: Scores, constraints: list[Constraint], f1_result: dict[str, Any]) -> None:
    """Print whether a system meets each target.

    Args:
        scores: The system's mean scores.
        constraints: The repetition and length targets.
        f1_result: The system's F1 record in a `divgen compare --json` against the baseline.
    """
    checks = {
        describe_constraint(constraint, scores): constraint.is_satisfied(scores) for constraint in constraints
    }
    has_interval = f1_result.get("low") is not None
    interval = f"{f1_result['low']:+.2f} to {f1_result['high']:+.2f}" if has_interval else "too few dialogues"
    f1_description = (
        f"F1 changes by {f1_result['difference']:+.2f} from {BASELINE}'s, "
        f"with its 95% interval ({interval}) above -{F1_TOLERANCE}"
    )
    checks[f1_description] = has_interval and f1_result["low"] > -F1_TOLERANCE
    for description, is_met in checks.items():
        print(f"  {'met' if is_met else 'MISSED':6}  {description}")


def print_tables(
    workflow: Workflow,
    tables: dict[str, dict[str, Row]],
    methods: dict[str, Row],
    data: Path,
    legend: dict[str, str],
) -> None:
    """Score the rows, and print the tables and the targets.

    Args:
        workflow: Runs the comparisons.
        tables: The paper's rows, by decoding and then by model. The baseline is first.
        methods: The rows of the other methods, from `BASELINE` to "best".
        data: The prepared dataset.
        legend: The flags behind each decoding and method.
    """

    def compare(name: str, rows: dict[str, Row], flags: str = "--paired-seeds") -> str:
        logs = {system: row.logs for system, row in rows.items()}
        metrics = ["f1", "length", *SENTENCE_COLUMNS.values(), *DIALOGUE_COLUMNS.values()]
        scoring_flags = build_scoring_flags(data, "test", *metrics)
        return workflow.compare(name, logs, scoring_flags, flags, "--words 0 --json")

    systems, signatures = {}, set()
    for decoding, rows in tables.items():
        systems[decoding] = read_mean_scores(compare(decoding, rows))
        for name, row in rows.items():
            records = [json.loads(path.read_bytes()) for path in row.perplexity_paths]
            for metric in records[0] if records else ():
                systems[decoding][name][metric] = mean(record[metric]["score"] for record in records)
                signatures |= {record[metric]["signature"] for record in records}
    human_rows = {"baseline": tables["beam"]["baseline"], HUMAN: Row([data / "text/test.response"], [])}
    human_scores = read_mean_scores(compare("people", human_rows, flags=""))[HUMAN]
    del human_scores["f1"]  # The human responses are the references.
    method_scores = read_mean_scores(compare("methods", methods))
    best_comparison = json.loads(compare("best", {name: methods[name] for name in (BASELINE, "best")}))
    f1_result = best_comparison["metrics"]["f1"]["systems"]["best"]

    print_repeat_tables(4, dict(list(systems["beam"].items())[:2]) | method_scores | {HUMAN: human_scores})
    print_repeat_tables(6, {f"{key}: {name}": systems[key][name] for key in systems for name in systems[key]})
    print(f"\nMeans over {len(f1_result['scores'])} seed(s). rrm-SOURCE-ALPHA names the selected alpha.")
    print(*(f"{name}: {flags or 'as the baseline'}" for name, flags in legend.items()), sep="\n")
    print(*sorted(signatures), "\nThe best combination's targets:", sep="\n")
    constraints = build_constraints(method_scores[BASELINE], human_scores)
    print_target_checks(method_scores["best"], constraints, f1_result)
