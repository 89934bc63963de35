"""Hypotheses and references, tokenized once for all metrics, and the settings that control scoring."""

import string
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from divgen_fairseq.errors import InputError
from divgen_fairseq.metrics.ngrams import Tokens, Vocabulary, concatenate_tokens
from divgen_fairseq.metrics.tokenizers import Tokenizer, select_tokenizer
from divgen_fairseq.progress import track_progress
from divgen_fairseq.tokenization.markers import merge_optional_markers, merge_subwords

# The name of a cached property of `Text`.
Tokenization = Literal["words", "repeat_words", "normalized_words"]

# Segments per batch: large enough to amortize numpy's call overhead, small enough for the CPU cache.
BATCH_SIZE = 500
_PUNCTUATION_TO_SPACE = str.maketrans(string.punctuation, " " * len(string.punctuation))
_ARTICLES = "a an the"


@dataclass(frozen=True)
class Settings:
    """The options that can change a score. All but the last are also flags of `divgen score`.

    Args:
        tokenize: The name of a sacrebleu tokenizer. None detects it from the text.
        lowercase: Whether to ignore letter case.
        dist_denominator: What DIST divides by: "ngrams" or "words".
        ead_vocab_size: EAD's vocabulary size, by default BERT's. Scores are comparable only at equal sizes.
        keep_markers: Whether to treat WordPiece and byte-level BPE markers as ordinary text.
        tokenizer_from_references: Whether to detect the tokenizer from the references only, so that
            separately scored outputs get the same one.
    """

    tokenize: str | None = None
    lowercase: bool = False
    dist_denominator: str = "ngrams"
    ead_vocab_size: int = 30522
    keep_markers: bool = False
    tokenizer_from_references: bool = False

    def __post_init__(self) -> None:
        if self.dist_denominator not in ("ngrams", "words"):
            raise InputError(f"--dist-denominator must be ngrams or words, not {self.dist_denominator!r}.")
        if self.ead_vocab_size < 2:
            raise InputError(f"--ead-vocab-size must be at least 2, not {self.ead_vocab_size}.")


@dataclass(frozen=True)
class Text:
    """The segments of one file, with their cached tokenizations.

    Args:
        lines: One string per segment, from `prepare_texts`.
        tokenizer: The tokenizer that splits a line into words.
        lowercase: Whether to lowercase the lines first.
        vocabulary: The word ids, shared by all texts that are scored together.
    """

    lines: Sequence[str]
    tokenizer: Tokenizer
    lowercase: bool
    vocabulary: Vocabulary

    def apply_lowercase(self, lines: Sequence[str]) -> Sequence[str]:
        """Return `lines`, lowercased if `self.lowercase` is set."""
        return [line.lower() for line in lines] if self.lowercase else lines

    def tokenize_lines(self, lines: Sequence[str]) -> Sequence[str]:
        """Return `lines` after `apply_lowercase`, with whitespace between all words."""
        lines, insert_spaces = self.apply_lowercase(lines), self.tokenizer.insert_spaces
        return [insert_spaces(line.rstrip()) for line in lines] if insert_spaces else lines

    @cached_property
    def words(self) -> Tokens:
        """The word ids of each segment."""
        return self._encode_in_batches(lambda lines: self.vocabulary.encode(self.tokenize_lines(lines)))

    @cached_property
    def repeat_words(self) -> Tokens:
        """`words`, with the `<<unk>>` of a fairseq reference mapped to the `<unk>` of a hypothesis."""
        if not any("<<unk>>" in line for line in self.lines):
            return self.words
        return self._encode_in_batches(
            lambda lines: self.vocabulary.encode(
                self.tokenize_lines([line.replace("<<unk>>", "<unk>") for line in lines])
            )
        )

    @cached_property
    def normalized_words(self) -> Tokens:
        """`words` under ParlAI's normalization: lowercased, without ASCII punctuation or articles."""
        article_ids = self.vocabulary.encode([_ARTICLES]).ids

        def encode_lines(lines: Sequence[str]) -> Tokens:
            tokens = self.vocabulary.encode(
                line.lower().translate(_PUNCTUATION_TO_SPACE) for line in self.tokenize_lines(lines)
            )
            keep_mask = ~np.isin(tokens.ids, article_ids)
            offsets = np.concatenate(([0], np.cumsum(keep_mask)))[tokens.offsets]
            return Tokens(tokens.ids[keep_mask], np.diff(offsets))

        return self._encode_in_batches(encode_lines)

    def free_tokenization(self, tokenization: Tokenization) -> None:
        """Remove the property named `tokenization` from the cache."""
        vars(self).pop(tokenization, None)

    def _encode_in_batches(self, encode_lines: Callable[[Sequence[str]], Tokens]) -> Tokens:
        batches = iter_batch_slices(len(self.lines), "splitting words")
        return concatenate_tokens(encode_lines(self.lines[batch]) for batch in batches)


class NbestLists(NamedTuple):
    """All hypotheses, concatenated by segment, and their number per segment, of shape [segment_count]."""

    text: Text
    list_sizes: np.ndarray


@dataclass(frozen=True)
class Corpus:
    """One system's output on a test set. Its length is the number of segments.

    Args:
        hypothesis: The system's output.
        references: One text per set of references.
        dialogues: Each segment's dialogue id, consecutive from 0, of shape [segment_count].
        settings: The scoring options.
        is_changed_by_nfc: Whether Unicode NFC normalization changed any text.
        marker_schemes: The pretrained tokenizer schemes whose subword markers were merged.
        sources: Each segment's source, with subwords merged, if known.
        nbest: The n-best lists, if any segment has several hypotheses.
    """

    hypothesis: Text
    references: Sequence[Text]
    dialogues: np.ndarray | None
    settings: Settings
    is_changed_by_nfc: bool
    marker_schemes: Sequence[str]
    sources: Sequence[str] | None = None
    nbest: NbestLists | None = None

    def __len__(self) -> int:
        return len(self.hypothesis.lines)

    @property
    def texts(self) -> list[Text]:
        """The hypothesis and then the references, which is the row order of `NgramTable.counts`."""
        return [self.hypothesis, *self.references]


class PreparedTexts(NamedTuple):
    """The result of `prepare_texts`. The last two fields are those of `Corpus`."""

    texts: list[Sequence[str]]
    is_changed_by_nfc: bool
    marker_schemes: Sequence[str]


def prepare_texts(texts: Sequence[Sequence[str]], settings: Settings) -> PreparedTexts:
    """Merge subwords and apply Unicode NFC, so that equal words are equal strings.

    Args:
        texts: The lines of each file.
        settings: The scoring options, of which `keep_markers` applies.
    """
    merged_texts = list(map(merge_subwords, texts))
    merged_texts, schemes = (
        (merged_texts, []) if settings.keep_markers else merge_optional_markers(merged_texts)
    )
    nfc_texts: list[Sequence[str]] = [
        [unicodedata.normalize("NFC", line) for line in lines] for lines in merged_texts
    ]
    return PreparedTexts(nfc_texts, nfc_texts != merged_texts, schemes)


def build_corpora(
    outputs: Sequence[Sequence[str]],
    references: Sequence[Sequence[str]],
    dialogues: Sequence[Hashable] | None,
    settings: Settings,
    sources: Sequence[str] | None = None,
    nbest_outputs: Sequence[Sequence[Sequence[str]] | None] = (),
) -> list[Corpus]:
    """Build one corpus per output, with a shared tokenizer, vocabulary and references.

    Args:
        outputs: The hypotheses of each system or seed.
        references: The lines of each set of references.
        dialogues: The dialogue id of each segment.
        settings: The scoring options.
        sources: The source of each segment.
        nbest_outputs: For each output, all hypotheses of each segment. Used only if every output has them.
    """
    segment_count = len(outputs[0])
    if not segment_count:
        raise InputError("there are no hypotheses to score.")
    columns_by_kind: dict[str, Sequence[Sized | None]] = {
        "hypotheses": outputs,
        "references": references,
        "dialogue ids": [dialogues],
        "sources": [sources],
        "n-best lists": nbest_outputs,
    }
    for kind, columns in columns_by_kind.items():
        for column in columns:
            if column is not None and len(column) != segment_count:
                raise InputError(
                    f"{segment_count:,} hypotheses but {len(column):,} {kind}. Pass one per hypothesis."
                )
    all_lines, is_changed_by_nfc, schemes = prepare_texts([*references, *outputs], settings)
    reference_count = len(references)
    use_references_only = references and settings.tokenizer_from_references
    tokenizer = select_tokenizer(
        settings.tokenize, all_lines[:reference_count] if use_references_only else all_lines
    )
    vocabulary = Vocabulary()
    texts = [Text(lines, tokenizer, settings.lowercase, vocabulary) for lines in all_lines]
    dialogue_ids = None if dialogues is None else assign_ids(dialogues)
    # Sources and n-best lists are prepared separately, so that they affect no other metric.
    sources = prepare_texts([sources], settings).texts[0] if sources and any(sources) else None
    nbest_lists = [_build_nbest_lists(lists, tokenizer, settings) for lists in nbest_outputs if lists]
    if len(nbest_lists) < len(outputs) or not all(nbest_lists):
        nbest_lists = [None] * len(outputs)
    return [
        Corpus(
            text, texts[:reference_count], dialogue_ids, settings, is_changed_by_nfc, schemes, sources, nbest
        )
        for text, nbest in zip(texts[reference_count:], nbest_lists, strict=True)
    ]


def _build_nbest_lists(
    lists: Sequence[Sequence[str]], tokenizer: Tokenizer, settings: Settings
) -> NbestLists | None:
    if any(isinstance(hypotheses, str) or not len(hypotheses) for hypotheses in lists):
        raise InputError("nbest must have one non-empty list of strings per hypothesis.")
    list_sizes = np.array(list(map(len, lists)))
    if list_sizes.max() == 1:
        return None
    (lines,) = prepare_texts([[line for hypotheses in lists for line in hypotheses]], settings).texts
    return NbestLists(Text(lines, tokenizer, settings.lowercase, Vocabulary()), list_sizes)


def iter_batch_slices(segment_count: int, progress_label: str) -> Iterator[slice]:
    """Yield slices of `BATCH_SIZE` segments.

    Args:
        segment_count: The total number of segments.
        progress_label: The label of the progress bar.
    """
    for start in track_progress(range(0, segment_count, BATCH_SIZE), progress_label):
        yield slice(start, start + BATCH_SIZE)


def assign_ids(values: Iterable[Hashable]) -> np.ndarray:
    """Map equal `values` to equal ids, consecutive from 0 in order of first occurrence."""
    ids: dict[Hashable, int] = {}
    return np.array([ids.setdefault(value, len(ids)) for value in values])
