import shutil

import pytest
from fairseq import utils

from divgen_fairseq.adapters.compat.config import evaluate_config_value
from divgen_fairseq.errors import InputError
from tests.support.checkpoints import save_modified_checkpoint
from tests.support.commands import PLUGIN


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" (0.9, 0.98)\n", (0.9, 0.98)),
        ("1000,2000", (1000, 2000)),
        ("[(512, 3)] * 2 + [(1024, -1)]", [(512, 3), (512, 3), (1024, -1)]),
        ("{'a': [True, None]}", {"a": [True, None]}),
    ],
)
def test_evaluate_config_value_accepts_literals_and_arithmetic(text, expected):
    assert evaluate_config_value(text) == expected


@pytest.mark.parametrize(
    "text", ["len([])", "().__class__", "[x for x in ()]", "f'{1}'", "9**9**9", "(1,", ""]
)
def test_evaluate_config_value_rejects_other_syntax(text):
    with pytest.raises(InputError, match="not evaluated"):
        evaluate_config_value(text)


def test_eval_bool_returns_default_for_non_string():
    assert (utils.eval_bool(None), utils.eval_bool(1, default=True), utils.eval_bool("True")) == (
        False,
        True,
        True,
    )


def test_generate_does_not_execute_code_in_checkpoint_config(
    commands, joined_data, stock_checkpoint, tmp_path
):
    def set_code_as_cutoff(state):
        state["cfg"]["model"].adaptive_softmax_cutoff = f"open({str(tmp_path / 'executed')!r}, 'w') and [8]"

    result = commands.generate(
        joined_data,
        save_modified_checkpoint(stock_checkpoint, tmp_path / "c.pt", set_code_as_cutoff),
        check=False,
    )
    assert not (tmp_path / "executed").exists()
    result.assert_fails_with("not evaluated")


IMPORT_THEN_USER_DIRS = """
import argparse, sys, divgen_fairseq
from fairseq import utils
for directory in sys.argv[1:]:
    utils.import_user_module(argparse.Namespace(user_dir=directory))
"""


def test_import_user_module_skips_only_duplicates_of_this_plugin(commands, tmp_path):
    link, copy, other_plugin = (
        tmp_path / "divgen_fairseq",
        tmp_path / "copy" / "divgen_fairseq",
        tmp_path / "other",
    )
    link.symlink_to(PLUGIN)
    shutil.copytree(PLUGIN, copy)
    other_plugin.mkdir()
    (other_plugin / "__init__.py").write_text("print('other plugin loaded')")
    result = commands.python(IMPORT_THEN_USER_DIRS, PLUGIN, link, copy, other_plugin)
    (warning,) = [line for line in result.output.splitlines() if "is not used" in line]
    assert str(copy) in warning
    assert "other plugin loaded" in result.stdout
