"""Subclasses of fairseq's `Dictionary`: a faster one, and one that encodes and decodes plain text."""

import contextlib
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from fairseq.data import Dictionary
from torch import Tensor

from divgen_fairseq.datasets.dialogue.schema import normalize_text
from divgen_fairseq.datasets.dialogue.storage import TextEncoder
from divgen_fairseq.datasets.layout import (
    MANIFEST_FILE_NAME,
    DialogueLayout,
    Manifest,
    check_dictionary,
    check_subword_model,
    load_subwords,
)
from divgen_fairseq.tokenization.subwords import SubwordModel


class FastDictionary(Dictionary):
    """A dictionary that converts token ids to strings faster."""

    def string(self, tensor: Any, *args: Any, **kwargs: Any) -> str:
        """Convert a 1-D tensor to a list first: iterating over it costs a third of the search's time."""
        is_one_sentence = isinstance(tensor, Tensor) and tensor.dim() == 1
        return super().string(tensor.tolist() if is_one_sentence else tensor, *args, **kwargs)


class TextDictionary(FastDictionary):
    """A dictionary with its subword model, so that fairseq's commands read and print plain text by default.

    Attributes:
        manifest: The manifest of the dialogue dataset.
        files: The contents of the manifest, dictionary and subword model, by file name.
    """

    manifest: Manifest
    files: dict[str, bytes]

    @classmethod
    def from_layout(cls, layout: DialogueLayout) -> "TextDictionary":
        """Load a dataset's dictionary, and verify it and the subword model against the manifest.

        Args:
            layout: The prepared dialogue dataset.
        """
        manifest = layout.read_manifest()
        dictionary_path, model_name = layout.get_dictionary_path(), Path(manifest["subwords"]["file"]).name
        files = {
            name: layout.read_bytes(name) for name in (MANIFEST_FILE_NAME, dictionary_path.name, model_name)
        }
        dictionary = cls.load(str(dictionary_path))
        check_dictionary(dictionary_path, dictionary.symbols, manifest)
        check_subword_model(layout.root / model_name, manifest)
        dictionary.manifest, dictionary.files = manifest, files
        return dictionary

    @classmethod
    def from_files(cls, files: dict[str, bytes]) -> "TextDictionary":
        """Restore a dictionary without its dataset.

        Args:
            files: The `files` attribute of the dictionary, as stored in a checkpoint.
        """
        with _write_temporary_files(files) as directory:
            return cls.from_layout(DialogueLayout(directory))

    @cached_property
    def subwords(self) -> SubwordModel:
        """The subword model. It is loaded lazily, so that training does not require its library."""
        with _write_temporary_files(self.files) as directory:
            return load_subwords(directory, self.manifest)

    @cached_property
    def _encoder(self) -> TextEncoder:
        return TextEncoder(self.subwords, self.symbols[: self.manifest["dictionary_size"]])

    def string(self, tensor: Any, bpe_symbol: Any = None, *args: Any, **kwargs: Any) -> str:
        """Decode token ids to plain text with the subword model. `bpe_symbol` is ignored."""
        if isinstance(tensor, Tensor) and tensor.dim() == 2:
            return "\n".join(self.string(row, None, *args, **kwargs) for row in tensor)
        return normalize_text(self.subwords.decode(super().string(tensor, None, *args, **kwargs).split()))

    def encode_line(self, line: str, *, add_if_not_exist: bool = True, **kwargs: Any) -> Tensor:
        """Normalize plain text and encode it with the subword model, if `add_if_not_exist` is false."""
        if add_if_not_exist:  # fairseq-generate assigns ids to output words in this way to compute BLEU.
            return super().encode_line(line, **kwargs)
        token_ids = self._encoder([normalize_text(line, self.manifest["lowercase"])])[0]
        return torch.tensor(token_ids if kwargs.get("append_eos", True) else token_ids[:-1])


@contextlib.contextmanager
def _write_temporary_files(files: dict[str, bytes]) -> Iterator[Path]:
    """Yield a temporary directory that contains `files`."""
    with tempfile.TemporaryDirectory() as directory:
        for name, contents in files.items():
            # The names may come from an untrusted checkpoint, so their directory parts are discarded.
            Path(directory, Path(name).name).write_bytes(contents)
        yield Path(directory)
