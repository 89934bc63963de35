"""A directory of scores, keyed by a hash of everything on which they depend."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from divgen_fairseq.evaluation.selection import Scores
from divgen_fairseq.fileio.atomic import atomic_write


def hash_files(paths: Iterable[Path]) -> list[str]:
    """Return the SHA-256 digest of each file's contents.

    Args:
        paths: The files to read.
    """
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests


class ScoreCache:
    """One JSON file per decode, written atomically, so that concurrent runs can share the directory.

    Args:
        directory: The cache directory. It is created if it is missing.
        fingerprint: A JSON-serializable value that identifies all inputs other than a decode's own flags.
        metric_names: The metrics that an entry must have.
    """

    def __init__(self, directory: Path, fingerprint: object, metric_names: Sequence[str]) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory, self._fingerprint, self._metric_names = directory, fingerprint, metric_names

    def load_scores(self, flags: Sequence[str]) -> Scores | None:
        """Return the scores of the decode with `flags`, or None if its entry is missing or corrupt."""
        try:
            entry = json.loads(self._get_path(flags).read_bytes())
            return {name: float(entry[name]) for name in self._metric_names}
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def save_scores(self, flags: Sequence[str], scores: Scores) -> None:
        """Store `scores` as the result of the decode with `flags`."""
        with atomic_write(self._get_path(flags)) as temporary_path:
            temporary_path.write_text(json.dumps(scores), encoding="utf-8")

    def _get_path(self, flags: Sequence[str]) -> Path:
        key = json.dumps([self._fingerprint, flags]).encode()
        return self._directory / f"{hashlib.sha256(key).hexdigest()}.json"
