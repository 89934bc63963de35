"""Runs `divgen` through its real entry point, in this process because that takes milliseconds."""

import contextlib
import io
import json

from divgen_fairseq.cli import main
from tests.support.commands import CommandResult, split_arguments


def run_divgen(*arguments, check=True):
    """Run `divgen` with `arguments`, split by `split_arguments`. With `check`, assert that it succeeds."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            code = main(split_arguments(*arguments))
        except SystemExit as exit_request:
            code = exit_request.code
    assert not (check and code), stderr.getvalue()
    return CommandResult(code, stdout.getvalue(), stderr.getvalue())


def run_divgen_json(*arguments):
    return json.loads(run_divgen(*arguments, "--json").stdout)


def compute_scores(*arguments):
    """Return the values that `divgen score` prints, by metric."""
    return {name: result["score"] for name, result in run_divgen_json("score", *arguments).items()}


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def format_log_lines(sentence_id, hypothesis, reference=None, source="quelle"):
    """Return the lines that fairseq-generate prints for one sentence."""
    return [
        f"S-{sentence_id}\t{source}",
        *([] if reference is None else [f"T-{sentence_id}\t{reference}"]),
        f"H-{sentence_id}\t-0.512345\t{hypothesis}",
        f"D-{sentence_id}\t-0.512345\t{hypothesis}",
        f"P-{sentence_id}\t-0.1000 -0.9000",
    ]
