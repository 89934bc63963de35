"""Runs the real commands, each in a separate process.

A `str` argument is split by `shlex.split`. Any other value, such as a path or a number, is one argument.
"""

import json
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

PLUGIN = Path(__file__).resolve().parents[2] / "divgen_fairseq"
SCRIPTS = Path(sysconfig.get_path("scripts"))
TIMEOUT_SECONDS = 300
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}

TINY_TRANSFORMER = (
    "--encoder-layers 1 --encoder-embed-dim 16 --encoder-ffn-embed-dim 32 --encoder-attention-heads 2 "
    "--decoder-layers 1 --decoder-embed-dim 16 --decoder-ffn-embed-dim 32 --decoder-attention-heads 2 "
    "--dropout 0"
)
# Flags given later override these.
TRAINING_FLAGS = (
    "--cpu --optimizer adam --lr 0.005 --batch-size 16 --max-update 2 --num-workers 0 "
    "--no-epoch-checkpoints --log-format json --log-interval 1"
)


def split_arguments(*arguments):
    return [
        word
        for argument in arguments
        for word in (shlex.split(argument) if isinstance(argument, str) else [str(argument)])
    ]


@dataclass
class CommandResult:
    returncode: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr

    def get_records(self, tag):
        """Return the records of `--log-format json` under one tag: "train_inner", "train" or "valid"."""
        record_lines = [line for line in self.output.splitlines() if f"| {tag} | {{" in line]
        return [json.loads(line[line.index("{") :]) for line in record_lines]

    def get_column(self, letter):
        """Return the text of each sentence's first `H-`, `T-`, `S-`, `D-` or `P-` line, ordered by id."""
        texts = {}
        for line in self.stdout.splitlines():
            if line.startswith(f"{letter}-"):
                fields = line.split("\t")
                texts.setdefault(int(fields[0][2:]), fields[-1])
        return [texts[index] for index in sorted(texts)]

    def assert_fails_with(self, *expected_texts):
        """Assert a failure without a traceback, whose message contains all of `expected_texts`."""
        assert self.returncode != 0, self.output
        assert "Traceback" not in self.output, self.output
        message = self.stderr.strip().splitlines()[-1]
        for text in expected_texts:
            assert str(text) in message, self.stderr


class Commands:
    """Runs commands in `work_directory`. Every method passes its keyword options to `launch`."""

    def __init__(self, work_directory):
        self._work_directory = work_directory
        self._server = None

    def run(self, command, *arguments, plugin=True, **options):
        """Run `fairseq-COMMAND`, with `--user-dir` unless `plugin` is false."""
        return self.launch([self._build_command_line(command, arguments, plugin)], **options)[0]

    def python(self, code, *arguments, **options):
        """Run `python -c CODE ARGUMENTS`, where the plugin can be imported but has not been."""
        options["env"] = {"PYTHONPATH": str(PLUGIN.parent), **options.get("env", {})}
        return self.launch([["-c", code, *split_arguments(*arguments)]], **options)[0]

    def train(self, data, save_dir, *arguments, **options):
        """Train for two updates by default, and save `save_dir / "checkpoint_last.pt"`."""
        return self.run("train", data, TRAINING_FLAGS, "--save-dir", save_dir, *arguments, **options)

    def generate(self, data, checkpoint, *arguments, **options):
        defaults = "--cpu --beam 2 --max-len-b 12 --num-workers 0"
        return self.run("generate", data, "--path", checkpoint, defaults, *arguments, **options)

    def train_on_two_ranks(self, data, save_dir, *arguments, backend="legacy_ddp", plugin=True, **options):
        """As `train`, on two CPU ranks; `backend` may also be "pytorch_ddp". Returns rank 0's result."""
        rendezvous_file = Path(tempfile.mkdtemp(dir=self._work_directory)) / "ranks"
        shared = (
            *(data, TRAINING_FLAGS, "--save-dir", save_dir, "--ddp-backend", backend),
            "--distributed-world-size 2",
            *("--distributed-init-method", rendezvous_file.as_uri(), *arguments),
        )
        command_lines = [
            self._build_command_line("train", (*shared, "--distributed-rank", rank), plugin)
            for rank in (0, 1)
        ]
        return self.launch(command_lines, **options)[0]

    def close(self):
        if self._server:
            self._server.communicate()

    @staticmethod
    def _build_command_line(command, arguments, plugin):
        line = [str(SCRIPTS / f"fairseq-{command}"), *split_arguments(*arguments)]
        if plugin:
            line += [f"common.user_dir={PLUGIN}"] if command == "hydra-train" else ["--user-dir", str(PLUGIN)]
        return line

    def launch(self, command_lines, *, check=True, fresh=False, stdin="", cwd=None, env=None):
        """Run Python command lines concurrently, and return a `CommandResult` for each.

        Args:
            command_lines: For each process, the arguments of `python`.
            check: Whether a nonzero exit code raises `AssertionError`.
            fresh: Whether to start a new interpreter instead of forking. Slow, but needed to test imports.
            stdin: The text on standard input.
            cwd: The working directory. By default, a new temporary directory.
            env: Additional environment variables.
        """
        jobs = [self._build_job(line, stdin, cwd, env) for line in command_lines]
        exit_codes = self._run_in_new_interpreters(jobs) if fresh else self._run_in_forks(jobs)
        results = [
            CommandResult(code, *(Path(stream).read_text(encoding="utf-8") for stream in job["streams"][1:]))
            for code, job in zip(exit_codes, jobs, strict=True)
        ]
        if check and any(exit_codes):
            reports = [f"{result.stdout[-1500:]}\n{result.stderr[-5000:]}" for result in results]
            raise AssertionError(
                "\n".join([f"exit codes {exit_codes}: {shlex.join(command_lines[0])}", *reports])
            )
        return results

    def _build_job(self, arguments, stdin, cwd, env):
        job_directory = Path(tempfile.mkdtemp(dir=self._work_directory))
        streams = {job_directory / "stdin": stdin, job_directory / "stdout": "", job_directory / "stderr": ""}
        for path, text in streams.items():
            path.write_text(text, encoding="utf-8")
        return {
            "arguments": arguments,
            "streams": [str(path) for path in streams],
            "cwd": str(cwd or job_directory),
            "env": env or {},
            "timeout": TIMEOUT_SECONDS,
        }

    def _run_in_forks(self, jobs):
        if self._server is None:
            self._server = subprocess.Popen(
                [sys.executable, Path(__file__).with_name("fork_server.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env={**os.environ, **ENVIRONMENT},
            )
        print(json.dumps(jobs), file=self._server.stdin, flush=True)
        return json.loads(self._server.stdout.readline())

    @staticmethod
    def _run_in_new_interpreters(jobs):
        children = []
        for job in jobs:
            stdin, stdout, stderr = job["streams"]
            with open(stdin) as input_file, open(stdout, "w") as out, open(stderr, "w") as err:
                children.append(
                    subprocess.Popen(
                        [sys.executable, *job["arguments"]],
                        stdin=input_file,
                        stdout=out,
                        stderr=err,
                        cwd=job["cwd"],
                        env={**os.environ, **ENVIRONMENT, **job["env"]},
                    )
                )
        try:
            return [child.wait(TIMEOUT_SECONDS) for child in children]
        finally:
            for child in children:
                child.kill()
