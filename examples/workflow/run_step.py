"""Runs one step under a lock. `python run_step.py STEP.json` is the command of each Snakemake job."""

import contextlib
import fcntl
import itertools
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from divgen_fairseq.errors import InputError, format_os_error

_PROGRESS_FORMATS = {
    "train_inner": "epoch {epoch}: update {num_updates}, perplexity {ppl}, {wps} tokens/s",
    "valid": "epoch {epoch}: done, validation perplexity {valid_ppl}",
}


@dataclass
class Step:
    """A command and its result.

    Attributes:
        kind: prepare, train, average, decode or score. The last two write standard output to `result`.
        result: The file that exists only once the step has finished.
        command: The program and its arguments.
        launcher: The words that precede the command to start several ranks.
        gpu_count: The number of GPUs without which the step must not start.
    """

    kind: str
    result: str
    command: list[str]
    launcher: list[str] = field(default_factory=list)
    gpu_count: int = 0

    def get_last_value(self, flag: str) -> str | None:
        """Return the effective value of `flag` in the command."""
        words = [part for word in self.command for part in word.split("=", 1)]
        return dict(itertools.pairwise(words)).get(flag)


@contextlib.contextmanager
def exit_on_error(error_path: Path | None = None) -> Iterator[None]:
    """Exit without a traceback on a signal or a user error, whose message goes to `error_path` if given."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except (InputError, OSError) as error:
        message = format_os_error(error) if isinstance(error, OSError) else str(error)
        if error_path:
            with contextlib.suppress(OSError):
                error_path.write_text(message, encoding="utf-8")
        sys.exit(f"error: {message}")


def count_gpus(required_count: int, launcher: list[str]) -> int:
    """Return the number of GPUs that torch can use under `launcher`. Fail below `required_count`."""
    code = "import torch; print('gpus:', torch.cuda.is_available() * torch.cuda.device_count())"
    output = subprocess.run([*launcher, "python", "-c", code], stdout=subprocess.PIPE, text=True).stdout
    gpu_count = min(map(int, re.findall(r"gpus: (\d+)", output)), default=0)
    if gpu_count < required_count:
        raise InputError(
            f"this preset trains on {required_count} GPU(s), but torch finds {gpu_count}. Use a GPU node, "
            "--profile for a cluster, or --size small. --stage prepare and --dry-run need no GPU."
        )
    return gpu_count


def _check_launcher(step: Step) -> None:
    """fairseq accepts any number of ranks, which would change the size of an update."""
    command = [*step.launcher, "sh", "-c", 'echo "ranks:$WORLD_SIZE:$SLURM_STEP_NUM_TASKS:"']
    probe = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if probe.returncode:
        raise InputError(f"--launcher {step.launcher[0]} cannot start a command. torchrun needs --no-python.")
    # A single Slurm task is not a rank: fairseq starts the ranks inside it.
    match = re.search(r"ranks:(?:(\d+)|:(?!1:)(\d+)):", probe.stdout)
    expected = step.get_last_value("--distributed-world-size")
    if match and (actual := match[1] or match[2]) != expected:
        raise InputError(f"--launcher starts {actual} ranks, but --ranks is {expected}. Make them equal.")


def _try_lock(file: IO[str], flags: int = fcntl.LOCK_NB) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | flags)
    except OSError as error:  # Any other error is a file system without locks.
        return not isinstance(error, BlockingIOError)
    return True


def _follow_training(output: IO[bytes], log: IO[bytes], name: str) -> str | None:
    """Copy `output` to `log` and print progress. Return why the run `name` is unfinished, or None."""
    other_lines = []
    for line_bytes in output:
        log.write(line_bytes)
        line = line_bytes.decode(errors="replace").rstrip()
        if match := re.search(r"\b(train_inner|valid)\W+(\{.*\})$", line):
            # Ranks may interleave their lines, and a criterion may omit a key. Neither must stop training.
            with contextlib.suppress(ValueError, KeyError):
                progress = _PROGRESS_FORMATS[match[1]].format_map(json.loads(match[2]))
                print(f"   {name}, {progress}", file=sys.stderr)
        else:
            other_lines.append(line)
            if "Loaded checkpoint" in line:
                print(f"   {line[line.index('Loaded checkpoint') :]}", file=sys.stderr)
    text = "\n".join(other_lines)
    is_timed_out = re.search("> stop_time_hours|has reached --stop-time-hours", text)
    if is_timed_out and not re.search(">= max_update|has reached --max-update", text):
        return "reached --stop-time-hours before its last update. Raise or remove that flag to resume"
    return None if "done training" in text else "exited before its last update. Run again to resume"


def _run_command(step: Step, lock: IO[str]) -> None:
    command, result = [*step.launcher, *step.command], Path(step.result)
    print(f"$ {shlex.join(command)}", file=sys.stderr)
    log_path = result.with_name("train.log") if step.kind == "train" else Path(f"{result}.messages")
    partial_path, problem = Path(f"{result}.partial"), None
    with contextlib.ExitStack() as stack:
        streams = {"stdout": sys.stderr}
        if step.kind in ("decode", "score"):
            streams["stdout"] = stack.enter_context(partial_path.open("wb"))
        if step.kind == "decode":
            streams["stderr"] = stack.enter_context(log_path.open("wb"))
        if step.kind == "train":
            result.parent.mkdir(exist_ok=True)
            log = stack.enter_context(log_path.open("ab", buffering=0))
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        environment = os.environ | {"PYTHONIOENCODING": "utf-8", "LOGLEVEL": "INFO"}
        # The command inherits the lock, and so keeps it if this process is killed.
        process = subprocess.Popen(command, env=environment, pass_fds=[lock.fileno()], **streams)
        stack.enter_context(process)
        stack.callback(process.terminate)
        if step.kind == "train":
            problem = _follow_training(process.stdout, log, result.parent.name)
        status = process.wait()
    if status:
        hint = "Its message is above."
        if log_path.exists():
            print(*log_path.read_text(errors="replace").splitlines()[-15:], sep="\n", file=sys.stderr)
            hint = f"Its output is in {log_path.absolute()}"
        if not shutil.disk_usage(".").free:
            hint = f"The disk of {Path.cwd()} is full. Free some space and run again."
        raise InputError(f"{step.command[0]} failed with status {status}. {hint}")
    if step.kind == "train":
        if problem or not result.with_name("checkpoint_last.pt").exists():
            raise InputError(f"{result.parent} {problem or 'has no checkpoint_last.pt. See its train.log'}.")
        if (
            step.get_last_value("--arch") == "transfertransfo"
        ):  # These take gigabytes, and only serve resuming.
            for path in result.parent.glob("checkpoint_*_*.pt"):
                path.unlink()
        result.touch()
    elif step.kind in ("decode", "score"):
        partial_path.replace(result)


def run_step(step: Step) -> None:
    """Run `step`, unless a concurrent run in the same directory finishes it first."""
    os.makedirs(".locks", exist_ok=True)
    with open(f".locks/{step.result.replace('/', '-')}", "w") as lock:
        if not _try_lock(lock):
            print(f"   waiting for another run, which is writing {step.result}", file=sys.stderr)
            _try_lock(lock, flags=0)
        if not os.path.exists(step.result):
            if step.launcher:
                _check_launcher(step)
            if step.gpu_count:
                count_gpus(1 if step.launcher else step.gpu_count, step.launcher)
            _run_command(step, lock)


def _run_job(step_path: Path, *device_lists: str) -> None:
    """Run the step in `step_path` on the first of `device_lists` that no other job has locked."""
    (error_path := step_path.with_suffix(".error")).unlink(missing_ok=True)  # This may be a retry.
    with exit_on_error(error_path), contextlib.ExitStack() as stack:
        for index, devices in enumerate(device_lists):
            if _try_lock(stack.enter_context(step_path.with_name(f"devices{index}.lock").open("w"))):
                os.environ["CUDA_VISIBLE_DEVICES"] = devices
                break
        run_step(Step(**json.loads(step_path.read_bytes())))


if __name__ == "__main__":
    _run_job(Path(sys.argv[1]), *sys.argv[2:])
