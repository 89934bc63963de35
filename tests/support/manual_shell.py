"""Runs a code block of the manual in bash, unmodified.

Commands run for real, with extra flags for tiny models and short runs. The only exceptions are those in
`TESTED_ELSEWHERE`, which need minutes or the network.
"""

import re
import shlex
import shutil
from importlib.metadata import metadata

import pytest

from divgen_fairseq.cli import build_parser
from tests.support.commands import PLUGIN, SCRIPTS, CommandResult, split_arguments
from tests.support.divgen import run_divgen
from tests.support.manual import ROOT
from tests.support.manual_files import TRANSFORMER_SIZES
from tests.support.models import JOINT, TINY_LSTM
from tests.support.recipes import run_bash, run_bash_with_forwarding

# Maps the start of a command to the file that executes it.
TESTED_ELSEWHERE = {
    "bash examples/quickstart.sh": "tests/examples/test_quickstart.py",
    "bash examples/iwslt14/run.sh": "tests/examples/test_iwslt14.py",
    "bash examples/dialogue/run.sh": "tests/examples/test_dialogue.py",
    "bash examples/personachat/run.sh": "tests/examples/test_personachat.py",
    "pip install divgen-fairseq": "tests/installation/test_install_commands.py",
    "uv pip install divgen-fairseq": "tests/installation/test_install_commands.py",
    "bash tests/run.sh": ".ci/run",
    "bash .ci/run": ".github/workflows/ci.yml",
}
MODEL_SIZES = {"transformer": TRANSFORMER_SIZES, "joint": JOINT, "lstm": TINY_LSTM, "transfertransfo": ""}
SHORT_SEARCH = "--num-workers 0 --max-len-a 0 --max-len-b 4"
EXTRA_FLAGS = {
    "fairseq-train": "--num-workers 0 --max-update 1",
    "fairseq-hydra-train": "dataset.num_workers=0 optimization.max_update=1 +model.decoder_embed_dim=16",
    "fairseq-validate": "--num-workers 0",
    "fairseq-generate": SHORT_SEARCH,
    "fairseq-interactive": SHORT_SEARCH,
    "ct2-fairseq-converter": "--force",
}
SUCCESS = CommandResult(0, "", "")


class ManualShell:
    """Runs blocks in `directory`, and records what happens to their commands.

    Attributes:
        executed_commands: Commands that ran for real, other than `divgen path`.
        skipped_commands: Keys of `TESTED_ELSEWHERE` for commands whose arguments were only validated.
    """

    def __init__(self, commands, directory):
        self._commands, self._directory = commands, directory
        self.executed_commands, self.skipped_commands = [], []

    def run_block(self, code):
        names = [*EXTRA_FLAGS, "divgen", "torchrun", "bash", "python", "pip", "uv"]
        arguments = ("-euo", "pipefail", "-c", code)
        return run_bash_with_forwarding(
            names, self._run_command, *arguments, exclude_pattern="^$", cwd=self._directory
        )

    def _run_command(self, cwd, name, arguments):
        command = " ".join([name, *arguments])
        for prefix in TESTED_ELSEWHERE:
            if command.startswith(prefix):
                self.skipped_commands.append(prefix)
                return self._validate_script(*arguments) if name == "bash" else self._validate_extras(command)
        if command != "divgen path":
            self.executed_commands.append(command)
        if name in EXTRA_FLAGS:
            return self._run_fairseq(name, arguments)
        if name == "divgen":
            return self._run_divgen(arguments)
        if name == "torchrun":
            return self._run_first_rank(arguments)
        return CommandResult(1, "", f"{command}: cannot run here, and is not in TESTED_ELSEWHERE")

    def _run_script(self, script, arguments, extra_flags):
        command_line = [str(script), *arguments, *split_arguments(extra_flags)]
        environment = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(PLUGIN.parent)}
        options = {"stdin": "my pet is red\n", "env": environment, "cwd": self._directory}
        return self._commands.launch([command_line], check=False, **options)[0]

    def _run_fairseq(self, name, arguments):
        extra_flags = EXTRA_FLAGS[name]
        if name == "fairseq-train":
            # Later commands of the block must load this run's checkpoints, not the fixture's.
            shutil.rmtree(self._directory / "checkpoints", ignore_errors=True)
            arch = arguments[arguments.index("--arch") + 1]
            extra_flags += " " + next(sizes for family, sizes in MODEL_SIZES.items() if family in arch)
        return self._run_script(SCRIPTS / name, arguments, extra_flags)

    def _run_divgen(self, arguments):
        if arguments[0] == "prepare":
            args = build_parser().parse_args(arguments)
            assert "://" not in getattr(args, "archive", ""), "a code block must not download a corpus"
            shutil.rmtree(self._directory / args.out, ignore_errors=True)  # The fixture may have created it.
        if arguments[0] == "tune":
            arguments = [*arguments, *split_arguments(SHORT_SEARCH)]
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self._directory)
            return run_divgen(shlex.join(arguments), check=False)

    def _run_first_rank(self, arguments):
        """Run the command of a `torchrun` line on one rank. tests/examples starts two."""
        from torch.distributed.run import parse_args

        args = parse_args(arguments)
        assert args.no_python
        return self._run_fairseq(args.training_script, args.training_script_args)

    def _validate_script(self, script, *arguments):
        if not script.startswith("examples/"):
            paths = [script, *(argument for argument in arguments if argument.startswith("tests/"))]
            assert all((ROOT / path).exists() for path in paths), paths
            return SUCCESS
        from fairseq.options import get_training_parser

        end = arguments.index("--") if "--" in arguments else len(arguments)
        _, unknown_flags = get_training_parser().parse_known_args(arguments[end + 1 :])
        assert not unknown_flags, unknown_flags
        # A recipe handles --help after it has accepted all other options.
        return run_bash(ROOT / script, *arguments[:end], "--help", cwd=self._directory)

    @staticmethod
    def _validate_extras(command):
        for extras in re.findall(r"divgen-fairseq\[(.*?)]", command):
            assert set(extras.split(",")) <= set(metadata("divgen-fairseq").get_all("Provides-Extra")), extras
        return SUCCESS
