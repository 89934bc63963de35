import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.commands import PLUGIN, SCRIPTS, TRAINING_FLAGS
from tests.support.models import RRM, RRM_TRANSFORMER

# Trains and scores in one new interpreter, where the package's other dependencies cannot be imported.
WITH_ONLY_FAIRSEQ = """
import shlex, sys
from fairseq_cli import train, generate
for name in sys.argv[3].split(","):
    sys.modules.setdefault(name, None)
for command, line in ((train, sys.argv[1]), (generate, sys.argv[2])):
    sys.argv = ["fairseq", *shlex.split(line)]
    command.cli_main()
print(sys.modules["divgen_fairseq"].__file__)
"""
NOT_REQUIRED_BY_FAIRSEQ = "sentencepiece,sacremoses,subword_nmt,scipy,matplotlib,transformers"


def test_user_dir_copy_needs_only_fairseq_dependencies(commands, joined_data, tmp_path):
    copy = shutil.copytree(PLUGIN, tmp_path / "checkout" / "divgen_fairseq")
    (tmp_path / "data").symlink_to(joined_data)
    common = "data --user-dir checkout/divgen_fairseq/"
    train = f"{common} {TRAINING_FLAGS} {RRM_TRANSFORMER} {RRM} --itf-lambda 0.4"
    generate = f"{common} --cpu --path checkpoints/checkpoint_last.pt --max-len-b 5 --scoring divgen"
    arguments = shlex.join([train, generate, NOT_REQUIRED_BY_FAIRSEQ])
    result = commands.python(WITH_ONLY_FAIRSEQ, arguments, cwd=tmp_path, env={"PYTHONPATH": ""}, fresh=True)
    assert "dist-2" in result.stdout
    assert result.stdout.splitlines()[-1] == str(copy / "__init__.py")


def test_divgen_path_loads_installed_plugin(commands, joined_data, tmp_path):
    if not (SCRIPTS / "divgen").exists():
        pytest.skip("the package is not installed")
    plugin_path = subprocess.run(
        [SCRIPTS / "divgen", "path"], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    result = commands.train(
        joined_data, tmp_path, RRM_TRANSFORMER, RRM, "--user-dir", Path(plugin_path.strip()), plugin=False
    )
    assert "rrm_loss" in result.get_records("train_inner")[0]


def test_plugin_architectures_are_unknown_without_user_dir(commands, joined_data, tmp_path):
    """Shows that the other tests load the plugin through `--user-dir`."""
    result = commands.train(joined_data, tmp_path, RRM_TRANSFORMER, plugin=False, check=False)
    result.assert_fails_with("invalid choice", "rrm_transformer")
