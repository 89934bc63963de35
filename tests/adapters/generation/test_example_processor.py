"""Adds the example decoding rule of CONTRIBUTING.md to a copy of the plugin, as its only change."""

import shutil

import pytest

from tests.support.commands import PLUGIN
from tests.support.contributing import read_example

EXAMPLE = read_example("A decoding rule")


@pytest.fixture(scope="module")
def plugin_directory(tmp_path_factory):
    directory = shutil.copytree(PLUGIN, tmp_path_factory.mktemp("plugin") / PLUGIN.name)
    (directory / "decoding/processors/frequency_penalty.py").write_text(EXAMPLE, encoding="utf-8")
    return directory


@pytest.fixture(scope="module")
def run_generate(commands, joined_data, stock_checkpoint, plugin_directory):
    arguments = (joined_data, stock_checkpoint, "--task divgen_translation --user-dir", plugin_directory)
    return lambda flags, **options: commands.generate(*arguments, flags, plugin=False, **options)


def has_repeat(line):
    return len(set(line.split())) < len(line.split())


def test_example_processor_removes_repeats_in_both_searches(run_generate):
    baseline = run_generate("--min-len 6")
    plugin_result = run_generate("--min-len 6 --frequency-penalty 100")
    fairseq_result = run_generate("--min-len 6 --frequency-penalty 100 --print-alignment hard")
    assert "fairseq's search" not in plugin_result.output and "fairseq's search" in fairseq_result.output
    assert any(map(has_repeat, baseline.get_column("H")))
    assert not any(map(has_repeat, plugin_result.get_column("H")))
    assert fairseq_result.get_column("H") == plugin_result.get_column("H")


def test_example_processor_flag_rejects_negative_value(run_generate):
    run_generate("--frequency-penalty -1", check=False).assert_fails_with("--frequency-penalty", "-1")


def test_example_processor_option_has_help_and_is_from_pretrained_keyword(
    commands, joined_data, stock_checkpoint, plugin_directory
):
    code = """
import sys
import divgen_fairseq
from fairseq import options
from fairseq.models import BaseFairseqModel
model = BaseFairseqModel.from_pretrained(*sys.argv[1:], frequency_penalty=100, min_len=6)
options.get_generation_parser().print_help()
source = model.src_dict[4]
print(model.translate(source), model.translate(source, frequency_penalty=0), sep="\\n")
"""
    arguments = (stock_checkpoint.parent, stock_checkpoint.name, joined_data)
    result = commands.python(code, *arguments, env={"PYTHONPATH": str(plugin_directory.parent)})
    assert "per earlier occurrence" in " ".join(result.stdout.split())
    assert list(map(has_repeat, result.stdout.splitlines()[-2:])) == [False, True]
