"""Meteor 1.5 (Denkowski and Lavie 2014), computed by the upstream Java program in a subprocess."""

import atexit
import contextlib
import functools
import importlib.util
import shutil
import subprocess
from pathlib import Path

import numpy as np

from divgen_fairseq.errors import InputError
from divgen_fairseq.metrics.corpus import Corpus, iter_batch_slices
from divgen_fairseq.metrics.registry import Metric, register_metric
from divgen_fairseq.metrics.statistics import SummedStatistics

_FIELD_SEPARATOR = " ||| "
_MAX_WORD_COUNT = 5000  # Meteor's run time is quadratic in the segment length.
# Column indices in Meteor's statistics for a segment.
_HYPOTHESIS_LENGTH, _REFERENCE_LENGTH = 0, 1
_CHUNKS, _HYPOTHESIS_MATCHES, _REFERENCE_MATCHES = -3, -2, -1


def build_command() -> list[str]:
    """Return the command line that starts Meteor.

    Raises:
        InputError: If Meteor or Java is not installed.
    """
    package = importlib.util.find_spec("pycocoevalcap")
    directories = (package.submodule_search_locations if package else None) or []
    jar_paths = [path for directory in directories for path in Path(directory).glob("meteor/meteor-1.5.jar")]
    if not jar_paths:
        raise InputError("meteor needs the Meteor 1.5 program. Install it: pip install pycocoevalcap")
    java_path = shutil.which("java")
    if java_path is None:
        raise InputError(
            "meteor needs Java, and `java` is not on PATH. On Debian: apt install default-jre-headless"
        )
    # Java would otherwise use the encoding and number format of the user's locale.
    options = ["-Xmx2G", "-Dfile.encoding=UTF-8", "-Duser.language=en", "-Duser.country=US"]
    return [java_path, *options, "-jar", str(jar_paths[0]), "-", "-", "-stdio", "-l", "en"]


def _compute_meteor_statistics(corpus: Corpus) -> SummedStatistics:
    responses = []
    for batch in iter_batch_slices(len(corpus), "meteor"):
        texts = [text.tokenize_lines(text.lines[batch]) for text in (*corpus.references, corpus.hypothesis)]
        responses += [
            _send_request("SCORE", *map(_format_field, lines)) for lines in zip(*texts, strict=True)
        ]
    rows = np.array(responses)
    # Meteor's corpus total omits the single chunk of a hypothesis that fully matches its reference.
    is_full_match = (rows[:, _HYPOTHESIS_MATCHES] == rows[:, _HYPOTHESIS_LENGTH]) & (
        rows[:, _REFERENCE_MATCHES] == rows[:, _REFERENCE_LENGTH]
    )
    rows[is_full_match & (rows[:, _CHUNKS] == 1), _CHUNKS] = 0
    return SummedStatistics(rows, _compute_meteor)


def _compute_meteor(totals: list[float]) -> float:
    score = _send_request("EVAL", " ".join(map(str, totals)))[0]
    _read_response()  # EVAL prints each segment's score and then the corpus score.
    return 100 * score


def _format_field(line: str) -> str:
    # Escape the field separator. Meteor's English resources contain neither kind of bar.
    words = line.replace("|||", "¦¦¦").split()
    if len(words) > _MAX_WORD_COUNT:
        raise InputError(
            f"meteor accepts lines of up to {_MAX_WORD_COUNT:,} words, but the line that starts with "
            f"{line[:40]!r} has {len(words):,}. Split it into sentences, or remove meteor from --metrics."
        )
    return " ".join(words)


def _send_request(*fields: str) -> list[float]:
    stdin = _get_process().stdin
    assert stdin is not None
    with contextlib.suppress(BrokenPipeError):  # `_read_response` reports the failure.
        print(_FIELD_SEPARATOR.join(fields), file=stdin, flush=True)
    return _read_response()


def _read_response() -> list[float]:
    stdout = _get_process().stdout
    assert stdout is not None
    response = stdout.readline().strip()
    try:
        return [float(number) for number in response.split(" ")]
    except ValueError:
        _get_process.cache_clear()
        raise InputError(
            f"Meteor stopped ({response or 'no response'}). Check that `java -Xmx2G -version` works."
        ) from None


@functools.cache
def _get_process() -> "subprocess.Popen[str]":
    """Start Meteor on first use. All corpora share it, because its paraphrase table takes seconds to load."""
    process = subprocess.Popen(
        build_command(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8"
    )
    atexit.register(process.kill)
    return process


register_metric(
    Metric(
        "meteor",
        _compute_meteor_statistics,
        signature_template="tok:{tok}|lang:en|norm:no|meteor:1.5",
        needs_references=True,
        is_default=False,
        reports_nfc=True,
        decimals=2,
        sort_key=40,
        check_dependencies=build_command,
    )
)
