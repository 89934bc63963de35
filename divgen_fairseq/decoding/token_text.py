"""Vocabulary tables of each token's characters, and of its effect on the layout of a line."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from divgen_fairseq.tokenization.schemes.base import BYTE_TOKEN

MAX_TOKEN_LENGTH = 16  # characters; the rest of a longer token is ignored
SPACE = ord(" ")
FIRST_LETTER = ord("a")


class LineState(IntEnum):
    """The position in a line. A row is a line of a list, a table or code; any other line is prose."""

    PARAGRAPH_START = 0
    LEADING_SPACE = 1
    PROSE = 2
    SENTENCE_END = 3
    LEADING_NUMBER = 4  # begins a paragraph if a space follows, and a row otherwise
    ROW_START = 5  # this state and the later ones are in a row
    ROW_NUMBER = 6
    ROW = 7
    ROW_SENTENCE_END = 8


class TokenText(NamedTuple):
    """The tables of one vocabulary.

    Attributes:
        characters: [vocab, MAX_TOKEN_LENGTH + 2] lowercase code points, padded with `SPACE`. Each run of
            punctuation and whitespace is one `SPACE`, and a syllabic character counts as two.
        lengths: [vocab] number of characters before the padding.
        next_states: [vocab, len(LineState)] state after the token, by the state before it.
        match_ids: [vocab] id that the token has in an exact match. Whisper's timestamps share one.
    """

    characters: Tensor
    lengths: Tensor
    next_states: Tensor
    match_ids: Tensor

    @classmethod
    def from_texts(cls, texts: Sequence[str]) -> "TokenText":
        """Build the tables from the text of each token, which is empty for a special token."""
        texts = [BYTE_TOKEN.sub(_decode_byte_token, text) if "<" in text else text for text in texts]
        normalization, classes = _Translation(_normalize_character), _Translation(_classify_character)
        normalized = [
            # Tokens that are part of a UTF-8 sequence all decode to U+FFFD, so the id distinguishes them.
            _SPACES.sub(" ", text.translate(normalization)).replace("\ufffd", chr(0x10000 + index % 0x10000))
            for index, text in enumerate(texts)
        ]
        normalized = [text[:MAX_TOKEN_LENGTH] for text in normalized]
        padded = "".join(text.ljust(MAX_TOKEN_LENGTH + 2) for text in normalized).encode("utf-32-le")
        next_states = b"".join(_compute_next_states(text.translate(classes)) for text in texts)
        return cls(
            torch.tensor(np.frombuffer(padded, "<i4")).view(len(texts), -1),
            torch.tensor([len(text) for text in normalized]),
            torch.tensor(np.frombuffer(next_states, np.uint8), dtype=torch.long).view(len(texts), -1),
            torch.arange(len(texts), dtype=torch.int32),
        )


_SPACES = re.compile("  +")


class _Translation(dict[int, str]):
    """A table for `str.translate` that calls `convert` once for each distinct character."""

    def __init__(self, convert: Callable[[str], str]) -> None:
        self._convert = convert

    def __missing__(self, code_point: int) -> str:
        return self.setdefault(code_point, self._convert(chr(code_point)))


def _decode_byte_token(match: re.Match[str]) -> str:
    return bytes.fromhex(re.sub("<0x|>", "", match[0])).decode(errors="replace")


def _normalize_character(character: str) -> str:
    if unicodedata.category(character)[0] not in "LMN" and character != "\ufffd":
        return " "
    return character.lower()[0] * (2 if unicodedata.east_asian_width(character) == "W" else 1)


def _classify_character(character: str) -> str:
    """Return one representative of the characters that have the same effect on a `LineState`."""
    for members in ("\n", " \r\xa0", ".!?…。！？।؟", "=|{}[]_<>`\\\t", "-*+•#", "\"'“”‘’«»„「」"):
        if character in members:
            return members[0]
    return "0" if character.isdigit() else "a"


@cache
def _compute_next_states(classes: str) -> bytes:
    """Return the state after the character `classes`, for each state before them."""
    if len(classes) == 1:
        return bytes(_compute_next_state(state, classes) for state in LineState)
    states = bytes(LineState)
    for character_class in classes:
        states = states.translate(_compute_next_states(character_class).ljust(256))
    return states


def _compute_next_state(state: LineState, character_class: str) -> LineState:
    is_row = state >= LineState.ROW_START
    at_line_start = state in (LineState.PARAGRAPH_START, LineState.LEADING_SPACE, LineState.ROW_START)
    is_number = state in (LineState.LEADING_NUMBER, LineState.ROW_NUMBER)
    match character_class:
        case "\n" if at_line_start or state in (LineState.SENTENCE_END, LineState.ROW_SENTENCE_END):
            return LineState.PARAGRAPH_START
        case "\n":
            return LineState.ROW_START
        case " ":
            return {
                LineState.PARAGRAPH_START: LineState.LEADING_SPACE,
                LineState.LEADING_SPACE: LineState.ROW_START,  # indentation
                LineState.LEADING_NUMBER: LineState.PROSE,
                LineState.ROW_NUMBER: LineState.ROW,
                LineState.ROW_SENTENCE_END: LineState.SENTENCE_END,
            }.get(state, state)
        case '"':
            return state
        case "0" if at_line_start or is_number:
            return LineState.ROW_NUMBER if is_row else LineState.LEADING_NUMBER
        case _ if is_number:
            return LineState.ROW
        case "." if not at_line_start:
            return LineState.ROW_SENTENCE_END if is_row else LineState.SENTENCE_END
    starts_row = character_class == "=" or (at_line_start and character_class == "-")
    return LineState.ROW if is_row or starts_row else LineState.PROSE
