"""The steps that recipes are written in."""

import argparse
import json
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from divgen_fairseq.errors import InputError
from divgen_fairseq.evaluation.score_cache import hash_files
from workflow.naming import ROOT, DirectoryIndex, build_name, hash_code, remove_neutral_flags
from workflow.run_step import Step, run_step

# A `str` is split as in a shell, a `Path` is one argument, and a sequence holds literal arguments.
Arguments = str | Path | Sequence[str]
_USER_DIR = ("--user-dir", str(ROOT / "divgen_fairseq"))


class LastStageReached(Exception):
    """Ends a recipe after `--stage`, or before the report of a dry run."""


def _flatten_arguments(*arguments: Arguments) -> list[str]:
    words = []
    for item in arguments:
        try:
            words += (
                shlex.split(item) if isinstance(item, str) else [item] if isinstance(item, Path) else item
            )
        except ValueError as error:
            raise InputError(f"{error} in the flags {' '.join(item.split())}. Correct the preset.") from None
    return list(map(str, words))


class Workflow:
    """Each step method returns the path of its result, and does nothing if that exists.

    Training, averaging and decoding are queued, and run in parallel when a later step reads a result.

    Args:
        settings: The result of `parse_settings`.
        is_dry_run: Whether to only collect `pending_steps`, and score outputs that exist.
    """

    def __init__(self, settings: argparse.Namespace, is_dry_run: bool) -> None:
        self.is_dry_run, self.directories = is_dry_run, DirectoryIndex(is_dry_run)
        self.pending_steps: dict[str, Step] = {}
        self._settings, self._stage = settings, None

    def log(self, message: str) -> None:
        """Print `message` on standard error, except in a dry run."""
        if not self.is_dry_run:
            print(message, file=sys.stderr)

    def begin_stage(self, stage: str, description: str) -> None:
        """Assign the following steps to `stage`, or end the recipe if `--stage` precedes it."""
        is_last_stage_over = self._settings.stage and self._settings.stage == self._stage
        if is_last_stage_over or stage == "report":
            self._run_pending_steps()
            if is_last_stage_over or self.is_dry_run:
                raise LastStageReached
        self._stage = stage
        self.log(f"\n== {stage}: {description}")

    def prepare(self, *arguments: Arguments, input_files: Sequence[Path] = ()) -> Path:
        """Run `divgen prepare` now. `input_files` are those that it reads from directories."""
        words = _flatten_arguments(*arguments)
        directory = self.directories.find_directory(build_name("data", words, input_files), words)
        command = ["divgen", "prepare", *words, "--out", str(directory)]
        self._add_step(Step("prepare", f"{directory}/divgen.json", command))
        return directory

    def train(self, name: str, data: Path, *flags: Arguments) -> Path:
        """Queue `fairseq-train` on `data`, and return its directory, whose name starts with `name`."""
        words, settings = _flatten_arguments(data, *flags), self._settings
        all_words = [*words, *settings.training_flags]
        legacy_arguments = (all_words, words + remove_neutral_flags(settings.training_flags))
        directory = self.directories.find_directory(build_name(name, all_words), *legacy_arguments)
        command = ["fairseq-train", str(data), *_USER_DIR, *all_words[1:]]
        command += ["--save-dir", str(directory), "--log-format", "json"]
        self._add_step(Step("train", f"{directory}/finished", command, settings.launcher, settings.gpu_count))
        return directory

    def average(self, run: Path, epoch_count: int) -> Path:
        """Queue the average of the last `epoch_count` epochs of `run`, the final checkpoint included."""
        if epoch_count == 1:
            return run / "checkpoint_last.pt"
        path = run / f"averaged-last-{epoch_count}.pt"
        command = f"divgen average {run} --last {epoch_count} --include-final --out {path}".split()
        return self._add_step(Step("average", str(path), command))

    def generate(self, data: Path, checkpoint: Path, *flags: Arguments) -> Path:
        """Queue `fairseq-generate`, and return its log. It uses fp32, because bf16 changes the scores."""
        words = _flatten_arguments("--path", checkpoint, "--compute-dtype fp32 --num-workers 0", *flags)
        path = checkpoint.with_name(build_name("generate", [*words, hash_code("decoding")]) + ".log")
        return self._add_step(Step("decode", str(path), ["fairseq-generate", str(data), *_USER_DIR, *words]))

    def measure_perplexity(self, data: Path, checkpoint: Path, *flags: Arguments) -> Path:
        """Queue `divgen perplexity`, and return its JSON file."""
        words = _flatten_arguments(data, "--path", checkpoint, "--compute-dtype fp32 --json", *flags)
        path = checkpoint.with_name(build_name("perplexity", [*words, hash_code("decoding")]) + ".json")
        return self._add_step(Step("decode", str(path), ["divgen", "perplexity", *words]))

    def compare(self, name: str | None, systems: Mapping[str, Sequence[Path]], *flags: Arguments) -> str:
        """Run `divgen compare` now, and return its output, or "" if a dry run does not have the inputs.

        Args:
            name: The start of the HTML report's file name, or None for no report.
            systems: Each system's outputs, one per seed. The first system is the baseline.
            flags: Further arguments.
        """
        specs = [f"{system}={','.join(map(str, paths))}" for system, paths in systems.items()]
        command = _flatten_arguments("divgen compare", specs, *flags)
        return self._run_scoring(command, [path for paths in systems.values() for path in paths], name)

    def score(self, output: Path, metric: str, *flags: Arguments) -> float | None:
        """Run `divgen score` now, and print and return `metric`. A dry run without `output` returns None."""
        command = _flatten_arguments("divgen score", output, "--json --metrics", metric, *flags)
        if not (text := self._run_scoring(command, [output])):
            return None
        self.log(f"   {metric} of {output}: {json.loads(text)[metric]['score']:.2f}")
        return json.loads(text)[metric]["score"]

    def _run_scoring(self, command: list[str], outputs: list[Path], report_name: str | None = None) -> str:
        self._run_pending_steps()
        if self.is_dry_run and not all(path.exists() for path in outputs):
            return ""
        # A run that is deleted and trained again has different outputs under the same paths.
        stem = build_name(report_name or "scores", [*command, hash_code("scoring"), *hash_files(outputs)])
        if not (result := Path(f"{stem}.txt")).exists():
            html_flags = ["--html", f"{stem}.html"] if report_name else []
            run_step(Step("score", str(result), command + html_flags))
        if report_name:
            self.log(f"   {Path.cwd() / stem}.html and .txt")
        return result.read_text(encoding="utf-8")

    def _add_step(self, step: Step) -> Path:
        if not Path(step.result).exists():
            if self._settings.stage not in (None, self._stage):
                raise InputError(
                    f"--stage {self._settings.stage} needs the results of --stage {self._stage} with the "
                    "same settings and code. Run that first."
                )
            if step.kind == "prepare" and not self.is_dry_run:
                run_step(step)
            else:
                self.pending_steps[step.result] = step
        return Path(step.result)

    def _run_pending_steps(self) -> None:
        if self.is_dry_run or not self.pending_steps:
            return
        if self._settings.jobs:
            from workflow.scheduler import run_with_snakemake

            run_with_snakemake(list(self.pending_steps.values()), self._settings)
        else:  # The quickstart has no --jobs, and needs no extra.
            for step in self.pending_steps.values():
                run_step(step)
        self.pending_steps.clear()
