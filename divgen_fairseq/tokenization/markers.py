"""Detection and merging of subword markers in whole texts, for every scheme in `schemes`."""

from collections.abc import Sequence

from divgen_fairseq.tokenization.schemes import list_schemes
from divgen_fairseq.tokenization.schemes.sentencepiece import WORD_START_MARKER
from divgen_fairseq.tokenization.schemes.subword_nmt import CONTINUATION_MARKER


def contains_subword_markers(lines: Sequence[str]) -> bool:
    """Return whether a text consists of the tokens of any subword scheme.

    Args:
        lines: The lines of the text.
    """
    return any(scheme.matches_text(lines) for scheme in list_schemes())


def has_fairseq_marker(token: str) -> bool:
    """Return whether a token has the marker of sentencepiece or of subword-nmt.

    Args:
        token: A symbol of a dictionary.
    """
    return token.startswith(WORD_START_MARKER) or token.endswith(CONTINUATION_MARKER)


def merge_subwords(lines: Sequence[str], references: Sequence[str] = ()) -> Sequence[str]:
    """Return a text with its sentencepiece and subword-nmt tokens merged, as fairseq's `--post-process` does.

    Args:
        lines: The lines of the text.
        references: Unmerged references from the same fairseq run. They identify the scheme when an
            undertrained model emits no marker.
    """
    merged_lines = list(lines)
    merge_in_place(merged_lines, references)
    return merged_lines


def merge_in_place(lines: list[str], references: Sequence[str] = ()) -> None:
    """Apply `merge_subwords` in place, so that a large file is in memory only once.

    Args:
        lines: The lines of the text. Overwritten.
        references: As in `merge_subwords`.
    """
    for scheme in list_schemes():
        if scheme.is_optional:
            continue
        if scheme.matches_text(lines) or (scheme.is_compatible(lines) and scheme.matches_text(references)):
            for index, line in enumerate(map(scheme.merge_line, lines)):
                lines[index] = line


def merge_optional_markers(texts: Sequence[Sequence[str]]) -> tuple[list[Sequence[str]], list[str]]:
    """Merge the tokens of the schemes that `--keep-markers` turns off, such as WordPiece and byte-level BPE.

    A text with too few markers to match a scheme is merged too if it is compatible and another text matches,
    so that all systems of a comparison are treated alike.

    Args:
        texts: The lines of each hypothesis and reference file.

    Returns:
        The merged texts, and the names of the schemes that matched.
    """
    merged_texts, scheme_names = list(texts), []
    for scheme in list_schemes():
        if scheme.is_optional and any(matches := list(map(scheme.matches_text, merged_texts))):
            scheme_names.append(scheme.name)
            merged_texts = [
                list(map(scheme.merge_line, lines)) if is_match or scheme.is_compatible(lines) else lines
                for lines, is_match in zip(merged_texts, matches, strict=True)
            ]
    return merged_texts, scheme_names
