"""Decode a transformers model with repeat control: one output line for each input line.

A line is a source for an encoder-decoder model, a prompt for a language model, a message for a model with a
chat template, and the path of a WAV file for Whisper. Line breaks within an output become spaces, unless
--json is given. The search defaults to the model's own generation config. Its own code is never run.

examples:
  divgen generate google-t5/t5-small --input news.en --prefix 'translate English to German: ' --beam 4
  divgen generate HuggingFaceTB/SmolLM2-135M-Instruct --input chats.jsonl --source-column prompt --json
  ls *.wav | divgen generate openai/whisper-tiny --source-lang en
"""

import argparse
import atexit
import gc
import importlib.util
import itertools
import json
import sys
from collections.abc import Iterator
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from divgen_fairseq.cli._arguments import parse_non_negative_int, parse_positive_float, parse_positive_int
from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.records import Record, get_suffix_format, parse_table
from divgen_fairseq.fileio.text import STDIN, get_display_name, iter_lines, read_lines
from divgen_fairseq.progress import track_progress

if TYPE_CHECKING:
    from divgen_fairseq.integrations.transformers.batching import Output

_BUFFER_BATCH_COUNT = 16
_MAX_LISTED_LINE_COUNT = 10
# Maps each flag that requires --sampling to its argument of `generate`.
_SAMPLING_OPTIONS = {"sampling_topk": "top_k", "sampling_topp": "top_p", "temperature": "temperature"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face model id, or a directory")
    count: dict[str, Any] = {"type": parse_positive_int, "metavar": "N"}
    add = parser.add_argument_group("input and output").add_argument
    add("--input", default=STDIN, metavar="FILE", help="default: standard input")
    add(
        "--source-column",
        metavar="COLUMN",
        help="the column to read from a CSV, TSV, JSON or JSON Lines file",
    )
    add("--prefix", metavar="TEXT", help="prepend this to every line")
    add("--no-chat-template", action="store_true", help="treat a line as a raw prompt")
    add(
        "--source-lang",
        metavar="CODE",
        help="the language of the input, for mBART, M2M-100, NLLB and Whisper",
    )
    add("--target-lang", metavar="CODE", help="the language of the output, for mBART, M2M-100 and NLLB")
    add("--max-input-tokens", **count, help="reject a longer line (default: the model's limit)")
    add("--json", action="store_true", help="print JSON Lines with line, output and truncated")

    add = parser.add_argument_group("search").add_argument
    add("--repeat-control", type=float, default=1.0, metavar="X", help="the strength; 0 is off (default: 1)")
    add(
        "--repeat-expectation",
        choices=("source", "frequency", "none", "loops"),
        help="the penalty (default: source if the model or its prefix is known to translate, else loops)",
    )
    add("--beam", **count, help="the beam size")
    add("--max-new-tokens", **count, help="stop an output here, with a warning (default: 512)")
    add("--sampling", action=argparse.BooleanOptionalAction, help="sample the output")
    add("--sampling-topk", **count, help="sample from the N most probable tokens")
    add("--sampling-topp", type=parse_positive_float, metavar="P", help="sample from this probability mass")
    add("--temperature", type=parse_positive_float, metavar="T", help="the sampling temperature")
    add("--seed", type=parse_non_negative_int, default=1, metavar="N", help="for sampling (default: 1)")

    add = parser.add_argument_group("speed").add_argument
    add("--batch-size", **count, default=16, help="lines per batch (default: 16)")
    add(
        "--buffer-size",
        **count,
        help="lines to read and sort at a time (default: 16 batches; 1 at a terminal)",
    )
    add("--device", help="a torch device (default: the GPU if there is one)")


def run(args: argparse.Namespace) -> None:
    """Load the model that `args` specifies, and print its output for each input line."""
    options = _build_search_options(args)
    records = _iter_records(args.input, args.source_column)
    is_terminal = args.input == STDIN and sys.stdin.isatty()
    if not is_terminal:  # a missing file fails before the model is loaded
        records = itertools.chain(list(itertools.islice(records, 1)), records)
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise InputError(
            "this command needs torch and transformers: pip install 'divgen-fairseq[transformers]'"
        )

    from divgen_fairseq.tokenization.pretrained import import_transformers

    with import_transformers(args.model) as transformers:
        transformers.logging.set_verbosity_error()
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()

    # transformers imports triton, which would report its frozen objects as leaks at exit.
    atexit.unregister(gc.freeze)

    import torch

    from divgen_fairseq.integrations.transformers.batching import iter_outputs
    from divgen_fairseq.integrations.transformers.line_decoders import LineSettings, build_line_decoder
    from divgen_fairseq.integrations.transformers.loading import load_model
    from divgen_fairseq.integrations.transformers.logits_processor import validate_options
    from divgen_fairseq.kernels.allocator import keep_freed_memory

    validate_options(args.repeat_control, args.repeat_expectation)
    values = {**vars(args), "options": options}
    settings = LineSettings(**{field.name: values[field.name] for field in fields(LineSettings)})
    decoder = build_line_decoder(*load_model(args.model, args.device), settings)
    keep_freed_memory()
    torch.manual_seed(args.seed)
    buffer_size = args.buffer_size or (1 if is_terminal else _BUFFER_BATCH_COUNT * args.batch_size)
    outputs = iter_outputs(decoder, records, get_display_name(args.input), args.batch_size, buffer_size)
    try:
        _print_outputs(outputs, args.json)
    except torch.OutOfMemoryError as error:
        raise InputError("the device is out of memory. Lower --batch-size or --beam.") from error
    except ValueError as error:
        if isinstance(error, InputError) or "trust_remote_code" not in str(error):
            raise
        raise InputError(
            f"the generation config of {args.model} selects a search that needs remote code, which this "
            "command never runs. Remove penalty_alpha, num_beam_groups, dola_layers or force_words_ids."
        ) from error


def _build_search_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the arguments of `generate` that flags set."""
    options = {"repeat_control": args.repeat_control, "num_beams": args.beam, "do_sample": args.sampling}
    for name, option in _SAMPLING_OPTIONS.items():
        options[option] = getattr(args, name)
        if options[option] is not None and not args.sampling:
            raise InputError(f"--{name.replace('_', '-')} requires --sampling. Add it.")
    if (args.sampling_topp or 0) > 1:
        raise InputError(f"--sampling-topp must be at most 1, but is {args.sampling_topp:g}.")
    return {name: value for name, value in options.items() if value is not None}


def _iter_records(path: str, column: str | None) -> Iterator[Record]:
    """Stream the lines of a text file, or read one column of a table."""
    name, file_format = get_display_name(path), get_suffix_format(path)
    if file_format is None:
        if column is not None:
            raise InputError(
                f"--source-column needs a .csv, .tsv, .json or .jsonl file, which {name} is not."
            )
        yield from itertools.starmap(Record, enumerate(iter_lines(path), 1))
        return
    if column is None:
        raise InputError(
            f"{name} is a table. Pass --source-column, or pipe the file to read it as plain text."
        )
    for record in parse_table(read_lines(path), name, file_format).select_column(column, "--source-column"):
        if not isinstance(record.value, str):
            raise InputError(
                f"{name}, line {record.line_number}: {column} is not a string. Choose a text column."
            )
        yield record


def _print_outputs(outputs: Iterator[tuple[int, "Output"]], as_json: bool) -> None:
    truncated_lines: list[int] = []
    multiline_lines: list[int] = []
    try:
        for line_number, (text, is_truncated) in (
            outputs if sys.stdout.isatty() else track_progress(outputs, "lines")
        ):
            if is_truncated:
                truncated_lines.append(line_number)
            if as_json:
                line = json.dumps(
                    {"line": line_number, "output": text, "truncated": is_truncated}, ensure_ascii=False
                )
                line = line.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)})
            else:
                parts = text.replace("\0", "").strip().splitlines()
                multiline_lines += [line_number] * (len(parts) > 1)
                line = " ".join(filter(None, parts))
            print(line, flush=True)
    finally:
        _print_warning(
            truncated_lines, "reached the length limit. Raise --max-new-tokens, or shorten the input"
        )
        _print_warning(multiline_lines, "had line breaks, which are now spaces. Pass --json to keep them")


def _print_warning(line_numbers: list[int], message: str) -> None:
    if line_numbers:
        listed_lines = ", ".join(map(str, line_numbers[:_MAX_LISTED_LINE_COUNT]))
        if (other_count := len(line_numbers) - _MAX_LISTED_LINE_COUNT) > 0:
            listed_lines += f" and {other_count:,} more"
        noun = "line" if len(line_numbers) == 1 else "lines"
        print(f"warning: the output for {noun} {listed_lines} {message}.", file=sys.stderr)
