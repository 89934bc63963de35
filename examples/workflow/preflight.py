"""Estimates what the remaining steps need, and checks it before any of them starts."""

import argparse
import os
import re
import shutil
from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from statistics import median

from divgen_fairseq.errors import InputError
from workflow.run_step import Step, count_gpus


def _estimate_gigabytes(run: Step, settings: argparse.Namespace) -> float:
    written_bytes = sum(path.stat().st_size for path in Path(run.result).parent.glob("*.pt"))
    return max(settings.gigabytes_per_run - written_bytes / 1e9, 0)


def format_plan(steps: Sequence[Step], settings: argparse.Namespace) -> str:
    """List the training runs among the remaining `steps`, with their time and disk space."""
    from tabulate import tabulate

    logs = (path.read_bytes() for path in Path().glob("*/train.log"))
    rates = [float(rate) for log in logs for rate in re.findall(rb'"train_ups": "([\d.]+)"', log)]
    measured_rate = median(rates or [0])
    rate, rows = measured_rate or settings.updates_per_second, []
    for run in (step for step in steps if step.kind == "train"):
        max_update = run.get_last_value("--max-update") or ""
        update_count = int(max_update) if max_update.isdecimal() else None
        hours = update_count and update_count / rate / 3600
        rows.append([Path(run.result).parent, update_count, hours, _estimate_gigabytes(run, settings)])
    totals = [sum(row[column] or 0 for row in rows) or None for column in (1, 2, 3)]
    headers = ["run", "updates", "hours", "GB"]
    table = tabulate([*rows, ["total", *totals]], headers, floatfmt=".1f", missingval="?") if rows else ""
    return (
        f"{table}\n{len(rows)} runs and {sum(step.kind == 'decode' for step in steps)} decodes remain. "
        "Selections that are still to be made may change them.\n"
        f"Hours are for one job at {rate:g} updates per second, "
        + ("as measured in --out." if measured_rate else "which the preset assumes.")
    )


def check_resources(steps: Sequence[Step], settings: argparse.Namespace) -> None:
    """Require the disk space and local GPUs that `steps` need, and fill `settings.device_lists`."""
    runs = [step for step in steps if step.kind == "train"]
    required, free = (
        sum(_estimate_gigabytes(run, settings) for run in runs),
        shutil.disk_usage(".").free / 1e9,
    )
    if required > free:
        raise InputError(
            f"{len(runs)} runs need {required:.0f} GB, but {Path.cwd()} has {free:.0f} GB free. Free some "
            "space, choose another --out, or correct gigabytes_per_run in the preset."
        )
    is_parallel = (settings.jobs or 1) > 1 and any(step.kind in ("train", "decode") for step in steps)
    if settings.profile or settings.launcher or not (is_parallel or (runs and settings.gpu_count)):
        return
    gpu_count = count_gpus(settings.gpu_count if runs else 0, [])
    if is_parallel and gpu_count:
        if (device_count := settings.jobs * settings.ranks) > gpu_count:
            raise InputError(f"--jobs times --ranks is {device_count}, but there are {gpu_count} GPUs.")
        devices = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpu_count)))).split(",")
        settings.device_lists = list(
            map(",".join, batched(devices[:device_count], settings.ranks, strict=True))
        )
