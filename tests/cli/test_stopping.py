"""Tests that a command exits cleanly, without partial output, after a signal or on a full disk."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import PLUGIN, split_arguments
from tests.support.divgen import run_divgen
from tests.support.full_disk import limit_file_size

STORED = Path(__file__).parents[1] / "stored"
RESULTS = STORED / "results"
WRITING_COMMANDS = {
    "parallel": ("prepare parallel", STORED / "bpe/text", "--src de --tgt en --out"),
    "dialogue": ("prepare dialogue", RESULTS / "a.txt", RESULTS / "b.txt", "--keep-leaks --out"),
    "compare": ("compare", RESULTS / "a.txt", RESULTS / "b.txt", "--html"),
    "average": ("average", STORED / "fork.pt", "--out"),
    "export": ("export", STORED / "fork.pt", "--out"),
}
# Runs `divgen` with a trainer that never returns. Like sentencepiece's native code, it cannot be interrupted.
BLOCKED_TRAINING_SCRIPT = """
import signal, sys, threading
import sentencepiece
from divgen_fairseq.cli import main

def train_forever(**options):
    print("training started", flush=True)
    while True:
        try:
            threading.Event().wait()
        except KeyboardInterrupt:
            pass

sentencepiece.SentencePieceTrainer.train = train_forever
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
sys.exit(main())
"""


@pytest.mark.parametrize("name", WRITING_COMMANDS)
def test_command_leaves_no_partial_output_when_disk_is_full(tmp_path, name):
    output_path = tmp_path / "résultat final"
    with limit_file_size(200):
        result = run_divgen(*WRITING_COMMANDS[name], output_path, check=False)
    result.assert_fails_with(f"cannot write {output_path}:", "Free some space")
    assert not list(tmp_path.iterdir())
    run_divgen(*WRITING_COMMANDS[name], output_path)
    assert list(tmp_path.iterdir()) == [output_path]


def start_python(*arguments, **streams):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, cwd=PLUGIN.parent, stderr=subprocess.PIPE, text=True, **streams)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_command_reports_error_when_stdout_is_full():
    with (
        open("/dev/full", "w") as full_device,
        start_python(
            "-m", "divgen_fairseq", "score", RESULTS / "a.txt", "--metrics", "length", stdout=full_device
        ) as process,
    ):
        (message,) = process.stderr
    assert process.returncode == 1 and "cannot write the output" in message


def test_prepare_removes_temporary_directory_on_sigterm(tmp_path):
    arguments = ("prepare", "dialogue", "/dev/stdin", "--format", "eou", "--out", tmp_path / "out")
    with start_python("-m", "divgen_fairseq", *arguments, stdin=subprocess.PIPE) as process:
        assert process.stderr.readline().startswith("reading") and list(tmp_path.iterdir())
        process.terminate()
        assert (process.stderr.read(), process.wait()) == ("", 143)
    assert not list(tmp_path.iterdir())


def test_prepare_exits_on_sigint_while_sentencepiece_is_training(tmp_path):
    arguments = split_arguments(*WRITING_COMMANDS["dialogue"], tmp_path / "out")
    with start_python("-c", BLOCKED_TRAINING_SCRIPT, *arguments, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == "training started\n"
            process.send_signal(signal.SIGINT)
            # Training never ends, so the timeout expires only if the command waits for it.
            assert process.wait(timeout=60) == 130
        finally:
            process.kill()
    assert not list(tmp_path.iterdir())
