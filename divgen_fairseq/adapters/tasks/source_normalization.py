"""The normalization that `divgen prepare` applied to a translation model's sources, for new input."""

import re
import unicodedata
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from fairseq import utils
from fairseq.tasks import FairseqTask
from fairseq.tasks.translation import TranslationTask

from divgen_fairseq.datasets.layout import read_manifest
from divgen_fairseq.datasets.translation.parallel import collapse_whitespace, normalize_source
from divgen_fairseq.errors import InputError
from divgen_fairseq.tokenization.markers import has_fairseq_marker

# Punctuation that Moses would have split off or escaped.
_UNTOKENIZED_PUNCTUATION = re.compile(r"""[^\W\d][,:!?](\s|$)|\w\.$|["']""")
_ESCAPED_PUNCTUATION = re.compile("&(apos|quot|amp|lt|gt|#91|#93|#124);")


def build_source_normalizer(task: FairseqTask, has_tokenizer: bool) -> Callable[[str], str]:
    """Return a function that normalizes an input line as `divgen prepare` did before subword encoding.

    Args:
        task: Its data directory and source dictionary record how the training text was prepared.
        has_tokenizer: Whether fairseq's `--tokenizer` runs on the result.
    """
    if not isinstance(task, TranslationTask):
        return str
    directories = utils.split_paths(task.cfg.data or "")
    manifest = read_manifest(Path(directories[0])) if directories[0] else {}
    if manifest.get("corpus") == "iwslt14":
        return _lowercase_line if has_tokenizer else partial(_tokenize_raw_line, task.cfg.source_lang)
    if manifest:
        return normalize_source
    # The dictionaries may have been copied without the manifest. Normalizing is then safe for the subword
    # schemes whose symbols contain no whitespace, unless the training text had decomposed accents.
    symbols = task.source_dictionary.symbols
    if not any(map(has_fairseq_marker, symbols)):
        return str
    return normalize_source if unicodedata.is_normalized("NFC", " ".join(symbols)) else collapse_whitespace


def _lowercase_line(line: str) -> str:
    return normalize_source(line).lower()


@cache
def _load_moses(language: str) -> Callable[[str], str]:
    try:
        from divgen_fairseq.tokenization.moses import PatchedMosesTokenizer
    except ImportError:
        raise InputError(
            "this model's training text was tokenized with Moses: install sacremoses, "
            "or pass tokenized, lower-case input"
        ) from None
    return PatchedMosesTokenizer(language)


def _tokenize_raw_line(language: str, line: str) -> str:
    """Tokenize and lowercase `line`. Moses is not idempotent, so it skips an already tokenized line."""
    line = normalize_source(line)
    is_tokenized = line == line.lower() and not _UNTOKENIZED_PUNCTUATION.search(line)
    if is_tokenized or _ESCAPED_PUNCTUATION.search(line):
        return line.lower()
    return _load_moses(language)(line.replace("\u2019", "'")).lower()
