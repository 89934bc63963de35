"""Runs every code block of the manual. Equations and sample output are fenced as `text`."""

import re
import shutil
from functools import cache

import pytest

from tests.support.divgen import run_divgen, write_lines
from tests.support.manual import PAGES, ROOT, list_code_blocks
from tests.support.manual_files import write_dialogue_files, write_translation_files
from tests.support.manual_shell import TESTED_ELSEWHERE, ManualShell

BLOCKS = [
    block
    for page in PAGES
    for block in list_code_blocks(page)
    # The extension examples in CONTRIBUTING.md have their own tests.
    if (block.page, block.language) != ("CONTRIBUTING.md", "python")
]
TRANSFORMERS_SETUP = f"""
import sys
sys.path.append({str(ROOT)!r})
from tests.support.tiny_transformers import build_gpt2
(model, tokenizer), text = build_gpt2(), "apple river"
"""


def parametrize_blocks(language):
    return pytest.mark.parametrize(
        "block", [block for block in BLOCKS if block.language == language], ids=str
    )


def assert_block_runs(commands, code, directory):
    shell = ManualShell(commands, directory)
    result = shell.run_block(code)
    assert result.returncode == 0, f"{code}\n{result.output[-3000:]}"
    assert shell.executed_commands or shell.skipped_commands, f"the block runs no command:\n{code}"


@pytest.fixture(scope="module")
def get_input_directory(commands, tmp_path_factory):
    return cache(lambda write_files: write_files(commands, tmp_path_factory.mktemp("manual")))


@pytest.fixture
def working_directory(get_input_directory, block, tmp_path):
    is_dialogue = re.search("dialogue|personachat|response", block.code)
    input_directory = get_input_directory(write_dialogue_files if is_dialogue else write_translation_files)
    shutil.copytree(input_directory, tmp_path, dirs_exist_ok=True)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


def test_code_blocks_use_only_tested_languages():
    assert {block.language for block in BLOCKS} == {"bash", "python", "json", "text"}
    command = re.compile(r"^\s*(divgen|fairseq-\S+|bash|python|pip) ", re.MULTILINE)
    assert not [str(block) for block in BLOCKS if block.language == "text" and command.search(block.code)]


@parametrize_blocks("bash")
def test_bash_block_runs(commands, block, working_directory):
    if " jq " in block.code and not shutil.which("jq"):
        pytest.skip("needs jq")
    assert_block_runs(commands, block.code, working_directory)


@parametrize_blocks("python")
def test_python_block_runs(commands, block, working_directory):
    setup = TRANSFORMERS_SETUP if "generate(model, tokenizer" in block.code else ""
    commands.python(setup + block.code, cwd=working_directory)


@parametrize_blocks("json")
def test_json_block_is_valid_dialogue_input(block, tmp_path):
    path = write_lines(tmp_path / "sample.jsonl", block.code.splitlines())
    run_divgen("prepare dialogue", path, "--valid-size 0 --test-size 0 --out", tmp_path / "data")


@pytest.mark.parametrize(("prefix", "test_file"), TESTED_ELSEWHERE.items())
def test_skipped_command_is_documented_and_named_by_its_test_file(prefix, test_file):
    assert any(prefix in block.code.replace('"', "") for block in BLOCKS)
    # tests/installation reads its commands from the page.
    script = prefix.split()[-1].removeprefix("examples/") if prefix.startswith("bash") else "docs/install.md"
    assert script in (ROOT / test_file).read_text(encoding="utf-8")


@pytest.mark.parametrize("code", ["true", "# a comment", 'echo "$(divgen path)"'])
def test_block_check_fails_when_no_command_runs(commands, tmp_path, code):
    with pytest.raises(AssertionError, match="runs no command"):
        assert_block_runs(commands, code, tmp_path)


@pytest.mark.parametrize(
    "command", ["python benchmarks/counting.py", "pip install x", "bash examples/workflow/launch.sh"]
)
def test_block_check_fails_when_command_is_neither_run_nor_listed(commands, tmp_path, command):
    with pytest.raises(AssertionError, match="is not in TESTED_ELSEWHERE"):
        assert_block_runs(commands, command, tmp_path)


@pytest.mark.parametrize(
    "command",
    [
        "divgen compare a=a.txt b=b.txt --removed 1",
        'fairseq-generate data --user-dir "$(divgen path)" --removed 1',
        "bash examples/iwslt14/run.sh --size small --removed 1",
        "bash examples/iwslt14/run.sh -- --removed 1",
        "python benchmarks/scaling.py corpora --work inputs --removed 1",
        "python -m benchmarks.removed",
        'pip install "divgen-fairseq[removed] @ file://wheel"',
        "removed | cat; true",
    ],
)
def test_shell_fails_when_command_is_outdated(commands, tmp_path, command):
    result = ManualShell(commands, tmp_path).run_block(command)
    assert result.returncode != 0 and "removed" in result.stderr
