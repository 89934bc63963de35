"""Reading the logs of fairseq-generate and fairseq-interactive."""

import re

from divgen_fairseq.errors import InputError

_SCORE = r"(?:-?\d+\.\d+(?:e[-+]?\d+)?|-?\d+e-\d+|-?inf|nan)"
# Not anchored, because a scheduler's timestamp or a progress bar may precede a record on its line.
_RECORD = re.compile(r"(?<![A-Za-z0-9])([STHDPWACI])-(\d{1,12})\t")
# An editor may have trimmed the tab of an empty text, and a terminal turns tabs into spaces.
_RECORD_AT_LINE_START = re.compile(r"([STHDPWACI])-(\d{1,12})(?:\t| +|$)")
# If the tabs are preserved, only a tab ends a score: `cut -f1,3` leaves texts such as "2.5 million".
_SCORE_BEFORE_TAB = re.compile(rf"({_SCORE}|-?\d+(?=\t))(?:\t|$)")
_SCORE_BEFORE_SPACE = re.compile(rf"({_SCORE})(?:\s+|$)")
# Ordinary text may contain "vitamin D-3", but does not match this pattern.
_HYPOTHESIS_RECORD = re.compile(rf"^[HD]-\d+(?:\t| +-\d+\.\d{{4}})|\b[HD]-\d+\t{_SCORE}(?:\t|$)")
# fairseq's messages use its own log format or Python's, whichever was configured first.
_RUN_MESSAGE = re.compile(r"INFO(?: \| |:)fairseq_cli\.(?:generate|interactive)")
_RUN_END = re.compile(
    r"[ :]Translated (\d[\d,]{0,15}) sentences|[ :]Total time: |Generate \S+ with beam=\d+: "
)
_OTHER_LOG_LINE = re.compile(r"INFO(?: \| |:)fairseq|^[ST]-\d+\t|^Generate \S+ with beam=\d+: ")
# Under 2>&1, standard error can be written between a buffered record and its newline.
_INTERLEAVED_STDERR = re.compile(
    r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \| [A-Z]+ \| |(?:DEBUG|INFO|WARNING):(?:divgen_)?fairseq"
    r"|/\S{1,500}\.py:\d+: \w*Warning: "
)
_SKIP_WARNING = re.compile(r"(\d[\d,]{0,15}) samples have invalid sizes and will be skipped")
_TASK_SETTING = re.compile(r"'task': \{'_name': '(\w+)'")
_DIALOGUE_TASK = "divgen_dialogue"
# Without fairseq's messages, only the length of the sources distinguishes a chat from documents, some of
# which were skipped as too long.
_MAX_MEAN_CONTEXT_LENGTH = 50

_RECORD_BITS = {record_type: 1 << index for index, record_type in enumerate("STHDP")}


def is_hypothesis_record(line: str) -> bool:
    """Return whether `line` is an H- or D- line of a fairseq log."""
    return ("H-" in line or "D-" in line) and _HYPOTHESIS_RECORD.search(line) is not None


def is_other_log_line(line: str) -> bool:
    """Return whether `line` is an S- or T- line or a message of a fairseq log."""
    return ("\t" in line or "INFO" in line or "beam=" in line) and _OTHER_LOG_LINE.search(line) is not None


class LogParser:
    """A streaming parser for the log of one run. Call `parse_line` on every line, then `finish_parsing`.

    Args:
        name: The log's display name, for error messages.
        keep_sources: Whether to store the S- lines.

    Attributes:
        hypotheses: The best hypothesis, by sentence id.
        nbest: All hypotheses, by sentence id, for the sentences that have several.
        references: The T- lines, by sentence id.
        sources: The S- lines, by sentence id.
        has_chat_gaps: Whether the log is incomplete only by ids that may be a chat's blank or persona lines.
    """

    def __init__(self, name: str, keep_sources: bool = False) -> None:
        self.name = name
        self.keep_sources = keep_sources
        self.hypotheses: dict[int, str] = {}
        self.nbest: dict[int, list[str]] = {}
        self.references: dict[int, str] = {}
        self.sources: dict[int, str] = {}
        self.has_chat_gaps = False
        # For each sentence id, the union of the `_RECORD_BITS` of its lines.
        self._record_masks: dict[int, int] = {}
        self._last_id_by_type: dict[str, int] = {}
        self._best_score = 0.0
        self._has_start_message = self._has_end_message = False
        self._translated_count = self._skipped_count = self._source_token_count = 0
        self._is_interactive = False
        self._task_name: str | None = None

    def parse_line(self, line_number: int, line: str) -> None:
        """Store the record or message on one line.

        Args:
            line_number: The line's number, from 1.
            line: The line's text.
        """
        record = _RECORD_AT_LINE_START.match(line) or _RECORD.search(line)
        if record is None:
            self._parse_message(line)
            return
        record_type, sentence_id, text = record[1], int(record[2]), line[record.end() :]
        if ":" in text and (stderr_match := _INTERLEAVED_STDERR.search(text)):
            self._parse_message(text[stderr_match.start() :])
            text = text[: stderr_match.start()]
        if record_type not in _RECORD_BITS:
            self._is_interactive |= record_type == "W"
            return
        if record_type == "S":
            self._source_token_count += text.count(" ") + 1
        record_mask = self._record_masks.get(sentence_id, 0)
        is_duplicate = bool(record_mask & _RECORD_BITS[record_type])
        # The lines of an n-best list are consecutive. Any other duplicate id belongs to a second run.
        if is_duplicate and (record_type in "ST" or self._last_id_by_type[record_type] != sentence_id):
            raise InputError(
                f"{self.name}, line {line_number}: sentence {sentence_id} appears a second time, so the log "
                "contains two runs. Split it where the second starts, at or before this line, and score one "
                f"part: head -n {line_number - 1} or tail -n +{line_number}, piped to `divgen score -`."
            )
        self._record_masks[sentence_id] = record_mask | _RECORD_BITS[record_type]
        self._last_id_by_type[record_type] = sentence_id
        if record_type == "T":
            self.references[sentence_id] = text
        elif record_type == "S" and self.keep_sources:
            self.sources[sentence_id] = text
        elif record_type == "D" or (record_type == "H" and not record_mask & _RECORD_BITS["D"]):
            # D- is H- after fairseq's --bpe and --tokenizer are undone, as in the T- lines.
            score_match = (_SCORE_BEFORE_TAB if record[0].endswith("\t") else _SCORE_BEFORE_SPACE).match(text)
            score = float(score_match[1]) if score_match else 0.0
            hypothesis = text[score_match.end() :] if score_match else text
            if is_duplicate:
                self.nbest.setdefault(sentence_id, [self.hypotheses[sentence_id]]).append(hypothesis)
            else:
                self.nbest.pop(sentence_id, None)
            if not is_duplicate or score > self._best_score:
                self._best_score = score
                self.hypotheses[sentence_id] = hypothesis

    def finish_parsing(self) -> str | None:
        """Remove the sentences with missing lines, and return why the log is incomplete, or None."""
        if not self._record_masks:
            return "the log has no id below 10^12"
        expected_mask = 0
        for mask in set(self._record_masks.values()):
            expected_mask |= mask
        incomplete_ids = [
            sentence_id for sentence_id, mask in self._record_masks.items() if mask != expected_mask
        ]
        for sentence_id in incomplete_ids:
            self.hypotheses.pop(sentence_id, None)
        sentence_count, id_count = len(self.hypotheses), max(self._record_masks) + 1
        if incomplete_ids:
            return f"the log is truncated or corrupt: sentence {incomplete_ids[0]} is missing some lines"
        if self._has_start_message and not self._has_end_message:
            return (
                f"the log is truncated: it ends after {sentence_count:,} sentences, before fairseq's "
                "closing lines"
            )
        first_missing_id = next(index for index in range(id_count + 1) if index not in self.hypotheses)
        if self._skipped_count:
            return (
                f"fairseq skipped {self._skipped_count:,} of the sentences as too long for "
                f"--max-source-positions or --max-target-positions, the first being id {first_missing_id}"
            )
        if sentence_count < id_count:
            has_short_sources = self._source_token_count <= _MAX_MEAN_CONTEXT_LENGTH * sentence_count
            is_dialogue = self._task_name == _DIALOGUE_TASK if self._task_name else has_short_sources
            self.has_chat_gaps = self._is_interactive and is_dialogue
            return (
                f"the log is missing {id_count - sentence_count:,} of the ids 0 to {id_count - 1:,}, the "
                f"first being {first_missing_id}: it is truncated, or fairseq skipped those sentences"
            )
        if sentence_count < self._translated_count:
            return (
                f"the log contains {sentence_count:,} of the {self._translated_count:,} sentences that "
                "fairseq translated"
            )
        return None

    def _parse_message(self, line: str) -> None:
        if not self._has_start_message and _RUN_MESSAGE.search(line):
            self._has_start_message = True
            if not self._record_masks:  # A training run earlier in the file may have skipped sentences.
                self._skipped_count = 0
        if skip_match := _SKIP_WARNING.search(line):
            self._skipped_count += int(skip_match[1].replace(",", ""))
        if task_match := _TASK_SETTING.search(line):
            self._task_name = task_match[1]
        if end_match := _RUN_END.search(line):
            self._has_end_message = True
            self._translated_count += int((end_match[1] or "0").replace(",", ""))
