"""Measure the accuracy, false alarms, time and memory of `divgen detect`.

    python benchmarks/detection.py CORPORA [--only accuracy false-alarms speed] [--show N]

CORPORA holds hallucinations/labelled.csv (columns src, mt and repetitions) and the files that
`iter_clean_corpora` reads. Run the speed benchmark on an idle machine.
"""

import argparse
import csv
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from divgen_fairseq.fileio.text import iter_lines, read_lines
from divgen_fairseq.metrics import detect_loops

BOOTSTRAP_SAMPLE_COUNT = 10_000


def compute_f1(is_flagged: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Return the F1 score over the last axis of two boolean arrays."""
    return 2 * (is_flagged & is_positive).sum(-1) / (is_flagged.sum(-1) + is_positive.sum(-1))


def report_accuracy(corpora: Path) -> None:
    """Print F1 on the labelled translations. The detector's constants were chosen on the even row indices."""
    with (corpora / "hallucinations/labelled.csv").open(encoding="utf-8", newline="") as file:
        all_rows = list(csv.DictReader(file))
    print("| Rows | Source | Positives | Flagged | Correct | F1 | 95% interval |")
    for name, rows in (("development", all_rows[::2]), ("held-out", all_rows[1::2]), ("all", all_rows)):
        is_positive = np.array([row["repetitions"] == "1" for row in rows])
        samples = np.random.default_rng(0).integers(len(rows), size=(BOOTSTRAP_SAMPLE_COUNT, len(rows)))
        for sources in ([row["src"] for row in rows], None):
            is_flagged = np.zeros(len(rows), bool)
            is_flagged[[loop.line - 1 for loop in detect_loops([row["mt"] for row in rows], sources)]] = True
            low, high = np.percentile(compute_f1(is_flagged[samples], is_positive[samples]), [2.5, 97.5])
            print(
                f"| {name} | {'yes' if sources else 'no'} | {is_positive.sum()} | {is_flagged.sum()} | "
                f"{(is_flagged & is_positive).sum()} | {compute_f1(is_flagged, is_positive):.2f} | "
                f"{low:.2f} to {high:.2f} |"
            )


def iter_clean_corpora(corpora: Path) -> Iterator[tuple[str, list[str], list[str] | None]]:
    """Yield the name, the lines and the sources of each corpus of human text."""
    for name, pattern, language, source_language in (
        ("FLORES", "flores200/devtest.{}.gz", "en", "de"),
        ("FLORES", "flores200/devtest.{}.gz", "de", "en"),
        ("FLORES", "flores200/devtest.{}.gz", "ja", "en"),
        ("FLORES", "flores200/devtest.{}.gz", "zh", "en"),
        ("Multi30k", "multi30k/train.{}.gz", "en", "de"),
        ("newstest2014", "newstest2014/newstest2014.{}.gz", "en", "de"),
        ("IWSLT14", "iwslt14/test.{}", "en", "de"),
    ):
        lines, sources = (read_lines(corpora / pattern.format(code)) for code in (language, source_language))
        yield f"{name} {language}", lines, sources
    dialogues = iter_lines(corpora / "dailydialog/dialogues_test.txt")
    yield "DailyDialog", [turn.strip() for line in dialogues for turn in line.split("__eou__")[:-1]], None
    chats = map(json.loads, iter_lines(corpora / "japanese/dialogues.jsonl.gz"))
    yield "Japanese chats", [text for chat in chats for _, text in chat["utterances"]], None
    articles = map(json.loads, iter_lines(corpora / "summaries/news.jsonl.gz"))
    yield "Whole news articles", [" ".join(article["article"].split()) for article in articles], None


def report_false_alarms(corpora: Path, example_count: int) -> None:
    """Print the percentage of human lines that are flagged, and `example_count` spans from each corpus."""
    print("| Corpus | Lines | Flagged without source | With source |")
    for name, lines, sources in iter_clean_corpora(corpora):
        results = [detect_loops(lines), *([detect_loops(lines, sources)] if sources else [])]
        cells = (f"{100 * len(loops) / len(lines):.2f}%" for loops in results)
        print(f"| {name} | {len(lines):,} | {' | '.join(cells)} |")
        for loop in random.Random(0).sample(results[-1], min(example_count, len(results[-1]))):
            print(f"    {loop.score:.2f} {loop.kind} {loop.span[:120]}")


def iter_speed_inputs(corpora: Path) -> Iterator[tuple[str, list[Iterable[str]]]]:
    """Yield the name of each input, and the text of its output file and of any source file."""
    texts = [read_lines(corpora / f"newstest2014/newstest2014.{language}.gz") for language in ("en", "de")]
    for line_count in (1000, 1_000_000):
        files = [
            (f"{line}\n" for line in itertools.islice(itertools.cycle(lines), line_count)) for lines in texts
        ]
        yield f"{line_count:,} lines with sources", list(files)
    for length in (1_000_000, 10_000_000):
        for unit in ("ha ", ".", ".......-"):
            yield (
                f"One line of {length:,} characters of {unit!r}",
                [itertools.repeat(unit, length // len(unit))],
            )


def report_speed(corpora: Path) -> None:
    """Print the CPU time and peak memory of the command on each input."""
    print("| Input | CPU seconds | Peak MB |")
    for name, files in iter_speed_inputs(corpora):
        with tempfile.TemporaryDirectory() as directory:
            paths = [Path(directory, str(index)) for index in range(len(files))]
            for path, chunks in zip(paths, files, strict=True):
                with path.open("w", encoding="utf-8") as file:
                    file.writelines(chunks)
            flags = [f"--source={path}" for path in paths[1:]]
            command = [sys.executable, "-m", "divgen_fairseq", "detect", str(paths[0]), *flags]
            child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            _, child.returncode, usage = os.wait4(child.pid, 0)
        if child.returncode:
            sys.exit(f"divgen detect failed on: {name}")
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"| {name} | {usage.ru_utime + usage.ru_stime:.1f} | {peak_bytes / 1e6:,.0f} |", flush=True)


def main() -> None:
    """Run the selected benchmarks."""
    # Speed is first: a child's peak memory includes that of its parent before exec.
    benchmarks = {
        "speed": lambda: report_speed(args.corpora),
        "accuracy": lambda: report_accuracy(args.corpora),
        "false-alarms": lambda: report_false_alarms(args.corpora, args.show),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=benchmarks)
    parser.add_argument("--show", type=int, default=0, help="flagged spans to print per clean corpus")
    args = parser.parse_args()
    for name, run_benchmark in benchmarks.items():
        if name in args.only:
            run_benchmark()


if __name__ == "__main__":
    main()
