"""tests/commands/test_hydra.py covers the same errors under Hydra."""

import os

import pytest

from tests.support.commands import PLUGIN
from tests.support.models import TRANSFORMER

RAISE = "from divgen_fairseq.errors import InputError; raise InputError('--flag is wrong')"
PREAMBLE = "import fairseq, divgen_fairseq, torch\n"


@pytest.mark.parametrize(
    "code",
    [
        RAISE,
        # As fairseq starts a rank for each GPU; forked here only because that is faster.
        f"torch.multiprocessing.start_processes(lambda rank: exec({RAISE!r}), start_method='fork')",
        # The worker calls exec directly: a forkserver process cannot receive a lambda.
        f"list(torch.utils.data.DataLoader([{RAISE!r}], batch_size=None, num_workers=1, collate_fn=exec))",
    ],
    ids=["main process", "rank", "data worker"],
)
def test_exception_hook_prints_input_error_as_one_line(commands, code):
    result = commands.python(PREAMBLE + code, check=False)
    result.assert_fails_with()
    assert result.stderr.splitlines()[-1] == "error: --flag is wrong"


def test_exception_hook_prints_input_error_subclass_from_rank_as_one_line(commands):
    code = """
from divgen_fairseq.adapters.compat.data import SentenceTooLongError
def raise_error(rank):
    raise SentenceTooLongError(3, "is too long")
torch.multiprocessing.start_processes(raise_error, start_method="fork")
"""
    result = commands.python(PREAMBLE + code, check=False)
    result.assert_fails_with("error: sentence 3 is too long")


@pytest.mark.parametrize("code", ["int('x')", "open('absent')"])
def test_exception_hook_keeps_traceback_for_error_outside_fairseq(commands, code):
    assert "Traceback" in commands.python(PREAMBLE + code, check=False).stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_validate_fails_when_stdout_is_full(commands, joined_data, stock_checkpoint):
    code = (
        "import os; from fairseq_cli import validate\n"
        "os.dup2(os.open('/dev/full', os.O_WRONLY), 1); validate.cli_main()"
    )
    flags = ("--cpu --task translation --batch-size 8 --path", stock_checkpoint, "--user-dir", PLUGIN)
    commands.python(code, joined_data, *flags, check=False).assert_fails_with("cannot write the output")


def test_train_prints_one_line_for_missing_data(commands, joined_data, stock_checkpoint, tmp_path):
    commands.train(tmp_path / "typo", tmp_path, TRANSFORMER, check=False).assert_fails_with(tmp_path / "typo")
    commands.train(tmp_path, tmp_path, TRANSFORMER, check=False).assert_fails_with("--source-lang")
    resume_flags = ("--train-subset trian --restore-file", stock_checkpoint)
    commands.train(joined_data, tmp_path, TRANSFORMER, *resume_flags, check=False).assert_fails_with("trian")


@pytest.mark.parametrize(
    ("flags", "hint"),
    [
        ("--dataset-impl cached", "--dataset-impl names"),
        ("--max-source-positions 1 --disable-validation", "Raise --max-source-positions"),
    ],
)
def test_train_prints_one_line_when_flags_do_not_match_data(commands, joined_data, tmp_path, flags, hint):
    commands.train(joined_data, tmp_path, TRANSFORMER, flags, check=False).assert_fails_with(hint)
