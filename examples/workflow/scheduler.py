"""Runs steps in dependency order with Snakemake, on this machine or through a cluster profile."""

import argparse
import contextlib
import dataclasses
import gc
import json
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path

import psutil
import snakemake.cli

from divgen_fairseq.errors import InputError
from workflow.run_step import Step

_CLUSTER_THREAD_COUNT = 4
snakemake.cli.get_argument_parser()  # Imports the plugins once, instead of in each fork.
gc.freeze()  # Otherwise each fork's garbage collector would traverse and copy them.


def _write_config(steps: Sequence[Step], settings: argparse.Namespace, directory: Path) -> int:
    """Write the steps and the Snakefile's configuration to `directory`, and return the threads per job."""
    dependencies, markers = {}, {}
    for index, step in enumerate(steps):
        (directory / f"{index}.json").write_text(json.dumps(dataclasses.asdict(step)))
        # A step depends on each earlier step whose result, or run directory, its command names.
        command, marker = " ".join(step.command), f"{directory}/{step.kind}/{index}"
        dependencies[marker] = [other for path, other in markers.items() if path in command]
        markers[step.result.removesuffix("/finished")] = marker
    core_count = min(psutil.cpu_count(logical=False) or 1, os.process_cpu_count())
    default_count = (
        _CLUSTER_THREAD_COUNT if settings.profile else core_count // settings.jobs // settings.ranks
    )
    thread_count = int(os.environ.get("OMP_NUM_THREADS") or default_count or 1)
    config = {
        "dependencies": dependencies,
        "device_lists": settings.device_lists,
        "thread_count": thread_count,
        "gpu_counts": {"train": settings.gpu_count, "average": 0, "decode": min(settings.gpu_count, 1)},
    }
    (directory / "config.json").write_text(json.dumps(config))
    return thread_count


def _run_snakemake(arguments: list[str]) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell ignores it in a background job.
    snakemake.cli.main(arguments)


def run_with_snakemake(steps: Sequence[Step], settings: argparse.Namespace) -> None:
    """Run `steps`, each of which follows its dependencies, with `settings.jobs` at a time."""
    with tempfile.TemporaryDirectory(prefix=".jobs-", dir=".", ignore_cleanup_errors=True) as path:
        directory = Path(Path(path).name)
        thread_count = _write_config(steps, settings, directory)
        arguments = ["--snakefile", Path(__file__).with_name("Snakefile"), "--scheduler", "greedy"]
        arguments += ["--configfile", directory / "config.json", "--nolock", "--drop-metadata"]
        if settings.profile:
            arguments += ["--profile", settings.profile, "--jobs", settings.jobs]
        else:
            arguments += ["--profile", "none", "--cores", settings.jobs * thread_count, "--quiet", "all"]
        # A fork saves Snakemake's import time, and keeps its SIGTERM handler out of this process.
        process = multiprocessing.get_context("fork").Process(
            target=_run_snakemake, args=[list(map(str, arguments))]
        )
        process.start()
        try:
            process.join()
        except SystemExit:  # On SIGTERM Snakemake would wait for its jobs; on SIGINT it cancels cluster jobs.
            os.kill(process.pid, signal.SIGINT)
            raise
        finally:
            while process.is_alive():
                with contextlib.suppress(psutil.NoSuchProcess):
                    for child in [] if settings.profile else psutil.Process(process.pid).children(True):
                        child.terminate()
                process.join(1)
        if process.exitcode:
            messages = (path.read_text(encoding="utf-8") for path in directory.glob("*.error"))
            # A local Snakemake is quiet, in its log file too.
            hint = (
                "Its messages are above."
                if settings.profile
                else "Check the memory, and run again to resume."
            )
            raise InputError(next(messages, "") or f"Snakemake or a job failed or was killed. {hint}")
