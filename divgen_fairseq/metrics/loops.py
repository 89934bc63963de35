"""Detection of loops without references, for `divgen detect` and the metric `loop-rate`."""

import itertools
import math
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from divgen_fairseq.errors import InputError
from divgen_fairseq.metrics.corpus import Corpus
from divgen_fairseq.metrics.loop_spans import Span, find_spans
from divgen_fairseq.metrics.registry import Metric, register_metric
from divgen_fairseq.metrics.statistics import SummedStatistics, compute_percentage
from divgen_fairseq.tokenization.schemes import list_schemes

THRESHOLD_WITH_SOURCE = 0.5
# Higher, because without a source nothing discounts a repeat that is correct.
THRESHOLD_WITHOUT_SOURCE = 0.75
MIN_RUN_LENGTH = 3

_BATCH_CHARACTER_COUNT = 50_000
_SCHEME_SAMPLE_LINE_COUNT = 2000


class Segment(NamedTuple):
    """A hypothesis, its number from 1, and its source, which is blank if there is none."""

    line: int
    text: str
    source: str


@dataclass(frozen=True, slots=True)
class Loop:
    """A flagged segment.

    Attributes:
        line: The segment's number, from 1.
        score: The approximate number of extra copies, minus the source's.
        kind: "span" for a loop within the segment, or "run" for one of several identical segments in a row.
        text: The segment, with subwords merged and in Unicode NFC.
        start: The index in `text` of the loop's first character.
        end: The index after its last character.
    """

    line: int
    score: float
    kind: Literal["span", "run"]
    text: str
    start: int
    end: int

    @property
    def span(self) -> str:
        """The looping part of `text`."""
        return self.text[self.start : self.end]


def detect_loops(
    hypotheses: Iterable[str], sources: Iterable[str] | None = None, *, threshold: float | None = None
) -> list[Loop]:
    """Find the hypotheses that loop on characters, words or phrases, and runs of identical hypotheses.

    Args:
        hypotheses: One string per segment, read as a stream. Subword markers are merged.
        sources: One source per hypothesis, in any language. Its own repetition is discounted.
        threshold: The lowest score to flag within a segment. By default 0.5, or 0.75 without a source.

    Returns:
        The flagged segments, by descending score.

    Raises:
        InputError: If the inputs differ in length, or `threshold` is not positive.
    """
    for name, value in (("hypotheses", hypotheses), ("sources", sources)):
        if isinstance(value, str):
            raise InputError(f"{name} must be a list of strings, not one string.")
    return find_loops(iter_prepared_segments(_iter_segments(hypotheses, sources)), threshold)


def iter_prepared_segments(segments: Iterable[Segment], keep_markers: bool = False) -> Iterator[Segment]:
    """Merge subwords and apply NFC, as `prepare_texts` does, but detect schemes from the first lines only.

    Args:
        segments: The segments as read.
        keep_markers: Whether to treat WordPiece and byte-level BPE markers as ordinary text.
    """
    segments = iter(segments)
    sample = list(itertools.islice(segments, _SCHEME_SAMPLE_LINE_COUNT))
    schemes = [scheme for scheme in list_schemes() if not (keep_markers and scheme.is_optional)]
    text_schemes, source_schemes = (
        [scheme for scheme in schemes if scheme.matches_text(lines)]
        for lines in ([segment.text for segment in sample], [segment.source for segment in sample])
    )
    for line, text, source in itertools.chain(sample, segments):
        for scheme in text_schemes:
            text = scheme.merge_line(text)
        for scheme in source_schemes:
            source = scheme.merge_line(source)
        yield Segment(line, unicodedata.normalize("NFC", text), unicodedata.normalize("NFC", source))


def find_loops(segments: Iterable[Segment], threshold: float | None = None) -> list[Loop]:
    """Return the flagged segments by descending score. No other segment is kept in memory.

    Args:
        segments: The segments in order, with subwords merged.
        threshold: As in `detect_loops`.
    """
    if threshold is not None and not 0 < threshold < math.inf:
        raise InputError(f"threshold must be a finite number greater than 0, not {threshold}.")
    loops: dict[int, Loop] = {}
    run_finder = _RunFinder()
    for batch in _iter_batches(segments):
        loops.update((loop.line, loop) for loop in _iter_span_loops(batch, threshold))
        run_finder.add_segments(batch)
    for loop in run_finder.iter_loops():
        if loop.line not in loops or loop.score > loops[loop.line].score:
            loops[loop.line] = loop
    return sorted(loops.values(), key=lambda loop: (-loop.score, loop.line))


def _iter_segments(hypotheses: Iterable[str], sources: Iterable[str] | None) -> Iterator[Segment]:
    pairs = (
        zip(hypotheses, itertools.repeat(""))
        if sources is None
        else itertools.zip_longest(hypotheses, sources)
    )
    for line, (text, source) in enumerate(pairs, 1):
        if not (isinstance(text, str) and isinstance(source, str)):
            name = "source" if isinstance(text, str) else "hypothesis"
            raise InputError(f"{name} {line:,} is missing or is not a string. Pass one string per segment.")
        yield Segment(line, text, source)


def _iter_batches(segments: Iterable[Segment]) -> Iterator[list[Segment]]:
    batch, character_count = [], 0
    for segment in segments:
        batch.append(segment)
        character_count += len(segment.text) + 1
        if character_count >= _BATCH_CHARACTER_COUNT:
            yield batch
            batch, character_count = [], 0
    yield batch


def _iter_span_loops(batch: list[Segment], threshold: float | None) -> Iterator[Loop]:
    spans = find_spans([segment.text for segment in batch], threshold or THRESHOLD_WITH_SOURCE)
    # A source can only lower a score, so only those of the candidates are scored.
    candidates = [batch[index] for index in spans]
    source_spans = find_spans([segment.source for segment in candidates], math.ulp(0))
    for index, ((line, text, source), span) in enumerate(zip(candidates, spans.values(), strict=True)):
        score = round(span.score - source_spans.get(index, Span(0, 0, 0)).score, 6)
        if score >= (threshold or (THRESHOLD_WITH_SOURCE if source.strip() else THRESHOLD_WITHOUT_SOURCE)):
            yield Loop(line, score, "span", text, span.start, span.end)


class _RunFinder:
    """Collects runs of identical consecutive segments. A segment whose source also repeats is not counted."""

    def __init__(self) -> None:
        self._previous_segment = Segment(0, "", "")
        self._repeated_lines: list[int] = []
        self._runs: list[tuple[str, list[int]]] = []

    def add_segments(self, segments: Iterable[Segment]) -> None:
        for segment in segments:
            previous = self._previous_segment
            if segment.text.rstrip() != previous.text.rstrip() or segment.line != previous.line + 1:
                if self._repeated_lines:
                    self._close_run()
            elif segment.text.strip():
                source = segment.source.rstrip()
                if not source or source != previous.source.rstrip():
                    self._repeated_lines.append(segment.line)
            self._previous_segment = segment

    def iter_loops(self) -> Iterator[Loop]:
        self._close_run()
        for text, repeated_lines in self._runs:
            for line in (repeated_lines[0] - 1, *repeated_lines):
                yield Loop(line, float(len(repeated_lines)), "run", text, 0, len(text))

    def _close_run(self) -> None:
        if len(self._repeated_lines) + 1 >= MIN_RUN_LENGTH:
            self._runs.append((self._previous_segment.text.rstrip(), self._repeated_lines))
        self._repeated_lines = []


def _compute_loop_rate_statistics(corpus: Corpus) -> SummedStatistics:
    sources = corpus.sources or itertools.repeat("")
    rows = np.zeros((len(corpus), 3), np.int32)
    rows[:, 1] = 1
    for loop in find_loops(map(Segment, itertools.count(1), corpus.hypothesis.lines, sources)):
        rows[loop.line - 1] = 1, 1, loop.kind == "run"
    return SummedStatistics(rows, compute_percentage, ("looping", "lines", "in_runs"))


register_metric(
    Metric(
        "loop-rate",
        _compute_loop_rate_statistics,
        signature_template="norm:letters|source:{source}",
        decimals=2,
        sort_key=15,
    )
)
