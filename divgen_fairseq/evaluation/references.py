"""Validation of references, and their extraction from the T- lines of fairseq logs."""

import html
import re
from collections.abc import Sequence

from divgen_fairseq.errors import InputError
from divgen_fairseq.evaluation.columns import Column
from divgen_fairseq.evaluation.segment_ids import select_by_id
from divgen_fairseq.evaluation.system_output import SystemOutput

_SAMPLE_SIZE = 1000
# A few generic responses, such as "yes", can occur in unrelated references by coincidence.
_MIN_MISPLACED_COUNT = 5
_NON_WORD_CHARACTERS = re.compile(r"\W+")


def validate_reference_order(references: Column, output: SystemOutput) -> None:
    """Reject a reference file that contains a log's T- lines in another order. Other references are valid.

    Args:
        references: The lines of the reference file.
        output: The system output. It is ignored unless it is a log with T- lines.
    """
    if output.references is None:
        return
    lines = references.lines
    step = len(output.ids) // _SAMPLE_SIZE + 1
    sampled_keys = dict(
        zip(output.ids[::step], map(_make_comparison_key, output.references[::step]), strict=True)
    )
    unmatched_keys = {
        segment_id: key
        for segment_id, key in sampled_keys.items()
        if segment_id >= len(lines) or key != _make_comparison_key(lines[segment_id])
    }
    if 2 * len(unmatched_keys) <= len(sampled_keys):
        return
    line_numbers = {_make_comparison_key(line): line_number for line_number, line in enumerate(lines, 1)}
    misplaced_ids = {
        key: segment_id for segment_id, key in reversed(unmatched_keys.items()) if key and key in line_numbers
    }
    misplaced_count = len(misplaced_ids)
    if misplaced_count >= _MIN_MISPLACED_COUNT and 2 * misplaced_count > len(set(unmatched_keys.values())):
        key, segment_id = min(misplaced_ids.items(), key=lambda item: item[1])
        raise InputError(
            f"{references.file_name}, line {line_numbers[key]:,}: is the reference T-{segment_id} of "
            f"{output.name}, which belongs on line {segment_id + 1:,}, and most others are misplaced too. "
            "Pass the references in the order of the decoded test set, with no header."
        )


def extract_logged_references(outputs: Sequence[SystemOutput], ids: Sequence[int]) -> list[Sequence[str]]:
    """Return the T- lines of the logs, which must all agree.

    Args:
        outputs: The system outputs.
        ids: The segments to select.

    Returns:
        One set of references, or no set if no output has T- lines.
    """
    logs = [
        (output.name, select_by_id(output.references, ids, output.ids))
        for output in outputs
        if output.references is not None
    ]
    if not logs:
        return []
    first_name, first_references = logs[0]
    for name, references in logs[1:]:
        for segment_id, first_line, line in zip(ids, first_references, references, strict=True):
            if first_line != line and first_line.split() != line.split():
                raise InputError(
                    f"{first_name} and {name} have different references for sentence {segment_id}. If they "
                    "decode the same test set with different dictionaries, pass its text with --ref."
                )
    return [first_references]


def list_unknown_word_warnings(references: Sequence[Sequence[str]]) -> list[str]:
    """Return a warning if any set of `references` contains fairseq's unknown-word token."""
    line_count = sum("<unk>" in line for lines in references for line in lines)
    warning = (
        f"{line_count:,} reference(s) contain the unknown token (<unk> or <<unk>>), so the scores differ "
        "from those against the original references. Pass the original references with --ref."
    )
    return [warning] if line_count else []


def _make_comparison_key(line: str) -> str:
    """Return a form of `line` that is invariant to case, tokenization and Moses escapes."""
    return _NON_WORD_CHARACTERS.sub("", html.unescape(line).casefold())
