"""The files of a prepared dataset: their paths, the manifest, and the checksums that the manifest records.

Later releases must remain able to read this format, which the manual documents.
"""

import codecs
import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from divgen_fairseq.errors import InputError
from divgen_fairseq.tokenization.dictionary import (
    ANY_DICTIONARY_VARIABLE,
    compute_fingerprint,
    matches_fingerprint,
    read_symbols,
)
from divgen_fairseq.tokenization.pretrained import PretrainedTokenizer
from divgen_fairseq.tokenization.subwords import SUBWORD_MODELS, SubwordModel

FORMAT_VERSION = 1
MANIFEST_FILE_NAME = "divgen.json"
DIALOGUE_KIND = "dialogue"  # The manifest's "kind" in a dialogue dataset.
REBUILD_DATA_HINT = "Copy or prepare the data again."


type Manifest = dict[str, Any]


@dataclass(frozen=True)
class DatasetLayout:
    """The paths of a prepared dataset.

    Attributes:
        root: The dataset's directory.
        source: The source language.
        target: The target language.
    """

    root: Path
    source: str
    target: str

    @property
    def languages(self) -> tuple[str, str]:
        """The source and target languages."""
        return self.source, self.target

    def get_text_path(self, split: str, language: str) -> Path:
        """Return the file of plain sentences. The line at index N is fairseq's sentence id N.

        Args:
            split: The split's name.
            language: One of `languages`.
        """
        return self.root / "text" / f"{split}.{language}"

    def get_text_paths(self, split: str) -> list[Path]:
        """Return the plain text files of the source and target languages.

        Args:
            split: The split's name.
        """
        return [self.get_text_path(split, language) for language in self.languages]

    def get_subwords_path(self, split: str, language: str) -> Path:
        """Return the file of sentences split into subwords, which is aligned with the plain text.

        Args:
            split: The split's name.
            language: One of `languages`.
        """
        return self.root / "subwords" / f"{split}.{language}"

    def get_dictionary_path(self, language: str) -> Path:
        """Return the fairseq dictionary file.

        Args:
            language: One of `languages`.
        """
        return self.root / f"dict.{language}.txt"

    def get_binary_prefix(self, split: str, language: str) -> Path:
        """Return the path of fairseq's `.bin` and `.idx` files, without the suffix.

        Args:
            split: The split's name.
            language: One of `languages`.
        """
        return self.root / f"{split}.{self.source}-{self.target}.{language}"

    def write_manifest(self, entries: Manifest) -> None:
        """Write the manifest, with checksums of the existing subword model and dictionaries.

        Args:
            entries: All manifest entries except the format version, the languages and the checksums.
        """
        model_path = self.root / entries["subwords"]["file"]
        checksums: dict[str, Any] = {model_path.name: {"sha256": _hash_subword_model(model_path)}}
        for path in map(self.get_dictionary_path, self.languages):
            symbols = read_symbols(path)
            checksums[path.name] = {"symbols": len(symbols), "sha256": compute_fingerprint(symbols)}
        header = {"format_version": FORMAT_VERSION, "source": self.source, "target": self.target}
        text = json.dumps({**header, **entries, "checksums": checksums}, indent=2)
        (self.root / MANIFEST_FILE_NAME).write_text(text + "\n", encoding="utf-8")


@dataclass(frozen=True)
class DialogueLayout(DatasetLayout):
    """The paths of a prepared dialogue dataset, whose two "languages" are context and response."""

    source: str = "context"
    target: str = "response"

    def get_dictionary_path(self, language: str = "") -> Path:
        """Return the dictionary file, which contexts and responses share."""
        return self.root / "dict.txt"

    def get_array_path(self, split: str, name: str) -> Path:
        """Return the `.npy` file of one of a split's arrays.

        Args:
            split: The split's name.
            name: The array's name.
        """
        return self.root / f"{split}.{name}.npy"

    def read_manifest(self) -> Manifest:
        """Read the manifest, and check that it describes a dialogue dataset."""
        manifest = read_manifest(self.root)
        if manifest.get("kind") != DIALOGUE_KIND:
            raise InputError(
                f"{self.root} is not a prepared dialogue dataset. Pass the --out directory of divgen prepare "
                "dialogue or divgen prepare personachat."
            )
        _require_entry(self.root, manifest, str, "subwords", "file")
        _require_entry(self.root, manifest, bool, "lowercase")
        _require_entry(self.root, manifest, int, "dictionary_size")
        return manifest

    def read_pair_count(self, split: str) -> int:
        """Return the number of pairs in `split`. Raise `InputError` if the dataset has no such split.

        Args:
            split: The split's name.
        """
        manifest = self.read_manifest()
        splits = _require_entry(self.root, manifest, dict, "splits")
        if split not in splits:
            raise InputError(f"{self.root} has no split {split!r}. It has: {', '.join(sorted(splits))}.")
        _require_entry(self.root, manifest, str, "candidates", split)
        return _require_entry(self.root, manifest, int, "splits", split, "pairs")

    def read_bytes(self, relative_path: str | Path) -> bytes:
        """Return the contents of one of the dataset's files.

        Args:
            relative_path: A path relative to `root`.
        """
        path = self.root / relative_path
        try:
            return path.read_bytes()
        except (OSError, ValueError) as error:  # A corrupt manifest may contain an invalid file name.
            raise InputError(f"{path}: {getattr(error, 'strerror', error)}. {REBUILD_DATA_HINT}") from None

    def read_text(self, split: str, side: str) -> list[str]:
        """Return one utterance for each example.

        Args:
            split: The split to read.
            side: "context" or "response".
        """
        path, pair_count = self.get_text_path(split, side), self.read_pair_count(split)
        *lines, _ = self.read_bytes(path.relative_to(self.root)).decode(errors="replace").split("\n")
        if len(lines) != pair_count:
            raise InputError(
                f"{path} has {len(lines):,} lines, but its split has {pair_count:,} pairs. "
                f"{REBUILD_DATA_HINT}"
            )
        return lines

    def read_symbols(self) -> list[str]:
        """Return the dictionary's symbols by token id, after verifying them against the manifest."""
        symbols = read_symbols(self.get_dictionary_path())
        check_dictionary(self.get_dictionary_path(), symbols)
        return symbols


def get_dialogue_ids_path(directory: str | os.PathLike[str], split: str) -> Path:
    """Return the file that assigns each response of a split to a dialogue.

    The file has one id per line, aligned with the responses. An id is any non-blank text. Responses with
    equal ids belong to one dialogue, whether or not they are adjacent.

    Args:
        directory: The prepared dataset.
        split: The split's name.
    """
    return Path(directory, f"{split}.dialogue-ids")


def read_manifest(directory: Path) -> Manifest:
    """Read a manifest, and reject one with a newer format version.

    Args:
        directory: The prepared dataset.

    Returns:
        The manifest, or an empty dictionary if there is none, as after `fairseq-preprocess`.
    """
    path = directory / MANIFEST_FILE_NAME
    if not path.exists():
        return {}
    try:
        manifest = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        raise InputError(f"{path} is corrupt or truncated. {REBUILD_DATA_HINT}") from None
    version = _require_entry(directory, manifest, int, "format_version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{directory} has format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade divgen_fairseq."
        )
    return manifest


def load_subwords(directory: Path, manifest: Manifest | None = None) -> SubwordModel:
    """Verify and load a dataset's subword model.

    Args:
        directory: The prepared dataset.
        manifest: The dataset's manifest, if it has already been read.
    """
    model_classes: list[type[SubwordModel]] = [*SUBWORD_MODELS.values(), PretrainedTokenizer]
    for model_class in model_classes:
        if (path := directory / model_class.file_name).exists():
            check_subword_model(path, manifest)
            return model_class(path)
    file_names = " or ".join(model_class.file_name for model_class in model_classes)
    raise InputError(f"{directory} contains no {file_names}.")


def check_dictionary(path: Path, symbols: Sequence[str], manifest: Manifest | None = None) -> None:
    """Raise `InputError` if a dataset was binarized with a different dictionary.

    Args:
        path: The dataset's dictionary file, which identifies the checksum in the manifest.
        symbols: The symbols in use, by token id. Symbols appended after preparation are allowed.
        manifest: The dataset's manifest, if it has already been read.
    """
    checksum = _find_checksum(path, manifest, "symbols", int)
    if checksum and not matches_fingerprint(symbols[: checksum["symbols"]], checksum.get("sha256")):
        raise InputError(
            f"{path.parent} was prepared with another {path.name} than the one in use, so its token ids "
            "would map to the wrong symbols. To use a model's dictionary, prepare the text again with "
            f"--vocabulary-from DIR. If you only renamed symbols, set {ANY_DICTIONARY_VARIABLE}=1."
        )


def check_subword_model(path: Path, manifest: Manifest | None = None) -> None:
    """Raise `InputError` if a subword model does not match the checksum in its dataset's manifest.

    Args:
        path: The subword model's file in the dataset.
        manifest: The dataset's manifest, if it has already been read.
    """
    checksum = _find_checksum(path, manifest, "sha256", str)
    if checksum and _hash_subword_model(path) != checksum["sha256"]:
        raise InputError(
            f"{path} is truncated, or is not the file that the dataset was prepared with. {REBUILD_DATA_HINT}"
        )


def _require_entry(directory: Path, manifest: Any, expected_type: type, *keys: str) -> Any:
    """Return the manifest's value at the nested `keys`, which must be of `expected_type`."""
    value = manifest
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    if not isinstance(value, expected_type):
        raise InputError(
            f"{directory / MANIFEST_FILE_NAME} is corrupt: it has no valid {'.'.join(keys)}. "
            f"{REBUILD_DATA_HINT}"
        )
    return value


def _find_checksum(
    path: Path, manifest: Manifest | None, required_key: str, expected_type: type
) -> dict[str, Any] | None:
    """Return the manifest's checksum entry for the file `path`, or None if it records none."""
    directory = path.parent
    if manifest is None:
        manifest = read_manifest(directory)
    if "checksums" not in manifest or path.name not in _require_entry(directory, manifest, dict, "checksums"):
        return None
    _require_entry(directory, manifest, expected_type, "checksums", path.name, required_key)
    return manifest["checksums"][path.name]


def _hash_subword_model(path: Path) -> str:
    # Windows tools may add CRLF line endings or a byte-order mark to bpe.codes. Neither changes the model.
    contents = path.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    return hashlib.sha256(contents).hexdigest()
