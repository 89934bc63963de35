"""Names each result after a hash of what determines it, so that other settings never reuse or replace it.

Decodes and scores take minutes, so the plugin's code is part of their names. Training takes hours, so
datasets and runs keep their names after a code change, and a warning lists those that other code produced.
"""

import argparse
import contextlib
import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path

from divgen_fairseq.datasets.translation.parallel import find_language_file
from divgen_fairseq.evaluation.score_cache import hash_files

ROOT = Path(__file__).resolve().parents[2]
# For each phase, the paths in the plugin whose code cannot change its results.
_UNUSED_CODE = {"scoring": ("integrations",)}
_UNUSED_CODE["decoding"] = ("integrations", "evaluation", "report", "cli/compare", "cli/detect", "cli/tune")
_UNUSED_CODE["training"] = (*_UNUSED_CODE["decoding"], "decoding", "adapters/generation", "metrics")
_RESULT_NEUTRAL_FLAGS = (
    *("--log-interval", "--log-format", "--log-file", "--no-progress-bar", "--tensorboard-logdir"),
    *("--wandb-project", "--aim-repo", "--aim-run-hash", "--azureml-logging", "--stop-time-hours"),
    *("--num-workers", "--data-buffer-size", "--empty-cache-freq", "--distributed-port"),
)


def compute_digest(value: object) -> str:
    """Return 12 hexadecimal digits that identify a JSON-serializable `value`."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


@cache
def hash_code(phase: str) -> str:
    """Return a digest of the code and library versions that `phase`, a key of `_UNUSED_CODE`, may use."""
    paths = [
        path
        for package in (ROOT / "divgen_fairseq", ROOT / "divgen_fairseq_compat")
        for path in sorted([*package.rglob("*.py"), *package.rglob("templates/*")])
        if not path.relative_to(package).as_posix().startswith(_UNUSED_CODE[phase])
    ]
    return compute_digest([hash_files(paths), *map(version, ("torch", "fairseq-fixed", "sacrebleu"))])


@cache
def _hash_argument(argument: str) -> str:
    """Replace the absolute path of a file in `argument` with the digest of its contents."""
    path = argument.split("=", 1)[-1] if argument.startswith("--") else argument
    is_input_file = os.path.isabs(path) and os.path.isfile(path)
    return argument.removesuffix(path) + hash_files([Path(path)])[0] if is_input_file else argument


def remove_neutral_flags(flags: Sequence[str]) -> list[str]:
    """Return fairseq's `flags` without those that leave the trained weights unchanged."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in _RESULT_NEUTRAL_FLAGS:
        parser.add_argument(flag, nargs="?")
    return parser.parse_known_args(flags)[1]


def build_name(prefix: str, arguments: Sequence[str], input_files: Sequence[Path] = ()) -> str:
    """Return `prefix` with a hash of `arguments`, in which a directory stands for its `input_files`."""
    directories = {path.parent for path in input_files}
    words = [
        _hash_argument(word) for word in remove_neutral_flags(arguments) if Path(word) not in directories
    ]
    file_digests = [(path.name, _hash_argument(str(path))) for path in input_files]
    return f"{prefix}-{compute_digest([words, file_digests])}"


def list_files(directory: str | Path | None, *patterns: str) -> list[Path]:
    """Return the files in `directory`, if there is one, that match any of the glob `patterns`."""
    paths = (path for pattern in patterns if directory for path in Path(directory).glob(pattern))
    return sorted(filter(Path.is_file, paths))


def list_parallel_files(directory: str | Path, splits: Sequence[str], *languages: str) -> list[Path]:
    """Return the files of `splits` in `directory` that `divgen prepare parallel` reads."""
    paths = (
        find_language_file(Path(directory, split), language) for split in splits for language in languages
    )
    return list(filter(None, paths))


class DirectoryIndex:
    """Finds the directories of datasets and runs. With `is_dry_run`, it writes nothing."""

    def __init__(self, is_dry_run: bool) -> None:
        self._is_dry_run = is_dry_run
        self._outdated_names: dict[str, None] = {}

    def find_directory(self, name: str, *legacy_arguments: Sequence[str]) -> Path:
        """Return the directory `name`, or else the one that release 0.1.0 wrote for the same result.

        Args:
            name: The result of `build_name`.
            legacy_arguments: The alternatives for the arguments that `legacy_name.sh` hashes.
        """
        path = Path(name)
        if path.is_symlink() and len(path.readlink().parts) == 1:  # Its target may have been deleted.
            path = path.readlink()
        elif not os.path.lexists(name):
            path = _find_legacy_directory(name.rsplit("-", 1)[0], legacy_arguments) or path
            if path.name != name and not self._is_dry_run:
                with contextlib.suppress(FileExistsError):  # A concurrent run created the link.
                    os.symlink(path, name)
        record_path = Path(".code", path.name)
        if any(path.glob("checkpoint_last.pt")) or any(path.glob("divgen.json")):
            if not record_path.exists() or record_path.read_text() != hash_code("training"):
                self._outdated_names[path.name] = None
        elif not self._is_dry_run:
            record_path.parent.mkdir(exist_ok=True)
            record_path.write_text(hash_code("training"))
        return path

    def warn_about_outdated_results(self) -> None:
        """List the directories that `find_directory` returned although other code produced them."""
        if self._outdated_names:
            print(
                f"warning: reusing {', '.join(self._outdated_names)}, from another version of the training "
                "code. If the difference affects training, use a new --out.",
                file=sys.stderr,
            )


def _find_legacy_directory(prefix: str, alternatives: Sequence[Sequence[str]]) -> Path | None:
    for arguments in alternatives if any(Path().glob(f"{prefix}-{'[0-9a-f]' * 8}")) else ():
        command = ["bash", Path(__file__).with_name("legacy_name.sh"), prefix, *arguments]
        path = Path(subprocess.check_output(command, text=True))
        # That release marked a run as finished, and averaged it, when --stop-time-hours stopped it.
        is_truncated = any(b"> stop_time_hours" in log.read_bytes() for log in path.glob("train.log"))
        if path.is_dir() and not is_truncated:
            return path
    return None
