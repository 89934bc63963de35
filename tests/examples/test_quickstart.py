import importlib.util
import subprocess
import sys

import pytest

from divgen_fairseq.fileio.text import read_lines
from tests.support.commands import CommandResult, split_arguments
from tests.support.recipes import EXAMPLES, run_bash, run_recipe


def run_quickstart(flags, cwd, **variables):
    return run_bash(EXAMPLES / "quickstart.sh", *split_arguments(flags), cwd=cwd, **variables)


def test_quickstart_prints_table_and_reuses_results_on_rerun(commands, tmp_path):
    flags = "--pairs 160 --epochs=2 --only rrm --out 'résultats: a, b' -- --warmup-updates 1"
    timed_out_run = run_recipe(commands, "quickstart.sh", flags, "--stop-time-hours 1e-9", cwd=tmp_path)
    timed_out_run.assert_fails_with("reached --stop-time-hours before its last update")
    assert not list(tmp_path.glob("*/*/finished"))

    first_run = run_recipe(commands, "quickstart.sh", flags, cwd=tmp_path)
    assert "Loaded checkpoint" in first_run.stderr
    assert first_run.returncode == 0, first_run.output
    rows = [line.split()[0] for line in first_run.stdout.splitlines() if line.strip()]
    assert rows[-2:] == ["baseline", "rrm"]
    for word in ("bleu", "repeat", "dist-1", "dist-2", "length", "synthetic"):
        assert word in first_run.stdout.lower()
    assert first_run.stderr.count("$ fairseq-train") == first_run.stderr.count("epoch 2: done") == 2

    baseline_log, rrm_log = sorted(tmp_path.glob("*/*/train.log"))
    assert "rrm_head" in rrm_log.read_text()
    for log in (baseline_log, rrm_log):
        records = CommandResult(0, log.read_text(), "").get_records("valid")
        assert float(records[-1]["valid_ppl"]) < float(records[0]["valid_ppl"])

    second_run = run_quickstart(flags, tmp_path)
    assert second_run.stdout == first_run.stdout
    assert "$ fairseq" not in second_run.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epochs 0", "--epochs"),
        ("--epochs", "expected one argument"),
        ("--data ''", "--data needs a value"),
        ("--epoch 3", "unrecognized arguments: --epoch"),
        ("--only mmi", "--only"),
        ("--data .", "--src"),
        ("--src de", "--data"),
        ("--data . --src de --tgt en", "test.de is missing"),
    ],
)
def test_quickstart_rejects_invalid_options_before_writing_files(tmp_path, flags, message):
    run_quickstart(flags, tmp_path, UV_PROJECT_ENVIRONMENT="venv").assert_fails_with(message)
    assert not list(tmp_path.iterdir())


def test_quickstart_reports_unusable_python(tmp_path):
    run_quickstart("", tmp_path, UV_PROJECT_ENVIRONMENT="venv", UV_PYTHON="false").assert_fails_with(
        "false is not Python 3.15", "UV_PYTHON"
    )


def test_synthetic_corpus_has_no_duplicate_sentences(tmp_path):
    spec = importlib.util.spec_from_file_location("synthetic_corpus", EXAMPLES / "synthetic_corpus.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.write_corpus(tmp_path, 3000)
    sources = [line for path in tmp_path.glob("*.src") for line in read_lines(path)]
    assert len(set(sources)) == len(sources) == 3600


def test_synthetic_corpus_replaces_only_its_own_files(tmp_path):
    def write_corpus(directory):
        command = [sys.executable, EXAMPLES / "synthetic_corpus.py", directory, "--pairs", "10"]
        return subprocess.run(command, capture_output=True).returncode

    assert write_corpus(tmp_path / "generated") == write_corpus(tmp_path / "generated") == 0
    (tmp_path / "train.src").write_text("user data")
    assert write_corpus(tmp_path) != 0
    assert (tmp_path / "train.src").read_text() == "user data"
