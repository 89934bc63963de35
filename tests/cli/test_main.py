"""The `divgen` command, run as a separate process."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.commands import PLUGIN
from tests.support.divgen import run_divgen, write_lines


def run_with_import_log(*arguments, stdin=b"", **environment):
    command = [sys.executable, "-X", "importtime", "-m", "divgen_fairseq", *map(str, arguments)]
    result = subprocess.run(
        command,
        input=stdin,
        capture_output=True,
        cwd=PLUGIN.parent,
        env={**os.environ, **environment},
        check=True,
    )
    module_names = {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}
    return result.stdout.decode(), module_names


def test_path_prints_plugin_directory():
    assert Path(run_divgen("path").stdout.strip()).resolve() == PLUGIN


def test_help_imports_no_slow_dependency():
    stdout, module_names = run_with_import_log("--help")
    assert "score" in stdout and "compare" in stdout
    assert "argparse" in module_names and not module_names & {"numpy", "sacrebleu", "torch", "fairseq"}


def test_score_reads_stdin_without_importing_torch(tmp_path):
    reference_path = write_lines(tmp_path / "ref", ["café"])
    stdout, module_names = run_with_import_log(
        "score", "--json", "--ref", reference_path, stdin=gzip.compress("café café\r\n".encode("utf-16"))
    )
    assert json.loads(stdout)["repeat"]["score"] == 1
    assert "numpy" in module_names and not module_names & {"torch", "fairseq", "scipy"}


def test_compare_prints_utf8_in_ascii_locale(tmp_path):
    first_path, second_path = write_lines(tmp_path / "a", ["café café"]), write_lines(tmp_path / "b", ["thé"])
    stdout, _ = run_with_import_log(
        "compare", f"a={first_path}", f"b={second_path}", LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0"
    )
    assert "café" in stdout
