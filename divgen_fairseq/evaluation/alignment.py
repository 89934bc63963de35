"""Reading system outputs and the other files of a test set, aligned by segment id."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from divgen_fairseq.errors import InputError
from divgen_fairseq.evaluation.columns import Column, get_output_tables, read_column, select_columns
from divgen_fairseq.evaluation.references import (
    extract_logged_references,
    list_unknown_word_warnings,
    validate_reference_order,
)
from divgen_fairseq.evaluation.segment_ids import find_common_ids, renumber_chat_responses, select_by_id
from divgen_fairseq.evaluation.segments import FormatOptions
from divgen_fairseq.evaluation.system_output import read_output
from divgen_fairseq.fileio.text import STDIN, iter_lines
from divgen_fairseq.tokenization.markers import merge_in_place


@dataclass(frozen=True)
class InputPaths:
    """The files and columns to read. `outputs` are the systems' files; each other field is a flag's value."""

    outputs: Sequence[str]
    ref: Sequence[str] = ()
    dialogues: str | None = None
    split: str = "test"
    source: str | None = None
    buckets: str | None = None
    partial: bool = False
    hyp_column: str | None = None
    ref_column: Sequence[str] = ()
    source_column: str | None = None
    header: bool | None = None
    plain_text: bool = False


@dataclass(frozen=True)
class AlignedInputs:
    """The segments to score. Every text and label sequence has one entry per id.

    Args:
        ids: The segments' indices in the test set.
        outputs: The hypotheses of each output file.
        references: The lines of each set of references.
        dialogues: The dialogue ids, if any.
        sources: The source segments, if any.
        buckets: The bucket labels, if any.
        warnings: Messages to show with the scores.
        nbest_outputs: For each output file, all hypotheses of each segment, or None without n-best lists.
    """

    ids: Sequence[int]
    outputs: list[Sequence[str]]
    references: list[Sequence[str]]
    dialogues: Sequence[str] | None
    sources: Sequence[str] | None
    buckets: Sequence[str] | None
    warnings: list[str]
    nbest_outputs: list[Sequence[Sequence[str]] | None] = field(default_factory=list)


def read_aligned_inputs(
    inputs: InputPaths,
    keep_sources: bool = False,
    iter_file_lines: Callable[[str], Iterable[str]] = iter_lines,
) -> AlignedInputs:
    """Read all input files, and check that they match segment by segment.

    Args:
        inputs: The files and columns to read.
        keep_sources: Whether to use a log's S- lines as sources if `inputs` specifies none.
        iter_file_lines: Maps a path to its lines.
    """
    dialogue_path = inputs.dialogues and _resolve_dialogue_path(inputs.dialogues, inputs.split)
    test_set_paths = [
        path for path in (*inputs.ref, dialogue_path, inputs.source, inputs.buckets) if path is not None
    ]
    check_stdin_count([*inputs.outputs, *test_set_paths])
    options = FormatOptions(inputs.plain_text, inputs.header)
    keep_sources = keep_sources and not inputs.source
    outputs = [
        read_output(path, keep_sources, inputs.hyp_column, options, iter_file_lines)
        for path in inputs.outputs
    ]
    if inputs.hyp_column is not None:
        get_output_tables(outputs, "--hyp-column")  # Raises an error if no output has columns.
    files = {path: read_column(path, iter_file_lines(path)) for path in test_set_paths}
    reference_columns = select_columns(
        [files[path] for path in inputs.ref], inputs.ref_column, "--ref-column", outputs, options
    )
    source_columns = select_columns(
        [files[inputs.source]] if inputs.source else [],
        [] if inputs.source_column is None else [inputs.source_column],
        "--source-column",
        outputs,
        options,
    )
    for column in reference_columns:
        merge_in_place(column.lines)
    label_paths = [path for path in dict.fromkeys((dialogue_path, inputs.buckets)) if path is not None]
    columns = [*reference_columns, *source_columns, *(files[path] for path in label_paths)]

    outputs, chat_warnings = renumber_chat_responses(outputs, [column.lines for column in columns])
    for column, output in itertools.product(reference_columns, outputs):
        validate_reference_order(column, output)
    ids, id_warnings = find_common_ids(outputs, columns, inputs.partial)

    if source_columns:
        sources: Sequence[str] | None = select_by_id(source_columns[0].lines, ids)
    else:
        sources = next((select_by_id(log.sources, ids, log.ids) for log in outputs if log.sources), None)
    references = [select_by_id(column.lines, ids) for column in reference_columns]
    references = references or extract_logged_references(outputs, ids)
    return AlignedInputs(
        ids=ids,
        outputs=[select_by_id(output.hypotheses, ids, output.ids) for output in outputs],
        references=references,
        dialogues=None if dialogue_path is None else _select_labels(files[dialogue_path], ids),
        sources=sources,
        buckets=None if inputs.buckets is None else _select_labels(files[inputs.buckets], ids),
        warnings=chat_warnings + id_warnings + list_unknown_word_warnings(references),
        nbest_outputs=[output.nbest and select_by_id(output.nbest, ids, output.ids) for output in outputs],
    )


def check_stdin_count(paths: Sequence[str]) -> None:
    """Raise `InputError` if `paths` name standard input more than once."""
    if paths.count(STDIN) > 1:
        raise InputError("standard input (-) can be used for only one file.")


def _resolve_dialogue_path(path: str, split: str) -> str:
    if not Path(path).is_dir():
        return path
    # Imported here to keep the start of `divgen score` fast.
    from divgen_fairseq.datasets.layout import get_dialogue_ids_path

    ids_path = get_dialogue_ids_path(path, split)
    if not ids_path.is_file():
        raise InputError(f"--dialogues: {path} has no {ids_path.name}. Pass another --split, or an id file.")
    return str(ids_path)


def _select_labels(column: Column, ids: Sequence[int]) -> list[str]:
    labels = [column.lines[segment_id].strip() for segment_id in ids]
    if "" in labels:
        line_number = ids[labels.index("")] + 1
        raise InputError(f"{column.file_name}, line {line_number}: is blank. Every segment needs a label.")
    return labels
