import pytest

from divgen_fairseq.cli import main
from tests.support.commands import CommandResult, split_arguments


@pytest.fixture
def run_prepare(capsys, tmp_path):
    """Return a function that runs `divgen prepare ARGUMENTS --out tmp_path/out` in this process.

    It asserts that a failed command leaves no files.
    """

    def run_command(*arguments, out="out"):
        initial_paths = set(tmp_path.rglob("*"))
        try:
            exit_code = main(split_arguments("prepare", *arguments, "--out", tmp_path / out))
        except SystemExit as system_exit:
            exit_code = system_exit.code
        if exit_code:
            assert set(tmp_path.rglob("*")) == initial_paths
        return CommandResult(exit_code, *capsys.readouterr())

    return run_command
