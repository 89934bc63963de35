"""Reads PERSONA-CHAT in ParlAI's text format, and in the JSON formats of Hugging Face and XPersona."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from divgen_fairseq.datasets.dialogue.readers.discovery import SPLIT_BY_ALIAS
from divgen_fairseq.datasets.dialogue.schema import Dialogue
from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.records import iter_json_lines
from divgen_fairseq.fileio.text import iter_lines

PERSONA_LINE = re.compile(r"(your|partner['\u2019]s)\s+persona\s*:(.*)", re.IGNORECASE)
_NUMBERED_LINE = re.compile(r"\s*(\d{1,9})(?:[^\S\t]|(?=\t)|$)(.*)")
# Hugging Face's copy is tokenized, which inserted spaces into __SILENCE__.
_SILENCE_TOKEN = re.compile(r"\s*__ ?silence ?__\s*", re.IGNORECASE)

# A context, its response, and the candidate responses, which may include that response.
type _Example = tuple[str, str, list[str]]


def read_personachat(path: Path) -> Iterator[Dialogue]:
    """Yield the dialogues in a PERSONA-CHAT file.

    Args:
        path: A file in any of the three formats, which its first non-blank line identifies.
    """
    lines = enumerate(iter_lines(path), 1)
    for line_number, line in lines:
        if line.lstrip().startswith(("[", "{")):
            # Leading blank lines are restored so that JSON errors report the correct line number.
            text = "\n".join(chain([""] * (line_number - 1), [line], (next_line for _, next_line in lines)))
            yield from _parse_json(next(iter_json_lines([text], str(path))).value, path)
        elif line.strip():
            yield from _parse_parlai(chain([(line_number, line)], lines), path)


def strip_silence_token(text: str) -> str:
    """Replace `__SILENCE__`, ParlAI's placeholder for an empty context, with the empty string.

    Args:
        text: An utterance. It is returned unchanged unless it consists of that token.
    """
    return "" if _SILENCE_TOKEN.fullmatch(text) else text


def _build_dialogue(persona: list[str], examples: list[_Example], split: str | None = None) -> Dialogue:
    """Build a dialogue in which only the second speaker's turns are responses."""
    turns = [text for context, response, _ in examples for text in (strip_silence_token(context), response)]
    distractors = [
        [text for text in candidates if text.strip() != response.strip()]
        for _, response, candidates in examples
    ]
    return Dialogue(turns, range(1, len(turns), 2), persona, distractors if any(distractors) else (), split)


def _parse_parlai(lines: Iterable[tuple[int, str]], path: Path) -> Iterator[Dialogue]:
    persona: list[str] = []
    examples: list[_Example] = []
    previous_turn_number = 0
    for line_number, line in lines:
        if not line.strip():
            continue
        if not (line_match := _NUMBERED_LINE.match(line)):
            raise InputError(
                f"{path}, line {line_number}: does not start with a number, which ParlAI's format requires. "
                "Remove any title line. For other formats, use divgen prepare dialogue."
            )
        turn_number, text = int(line_match[1]), line_match[2]
        if turn_number == 1:
            if examples:
                yield _build_dialogue(persona, examples)
            persona, examples = [], []
        elif turn_number <= previous_turn_number:
            raise InputError(
                f"{path}, line {line_number}: is numbered {turn_number} after {previous_turn_number}. "
                "Numbers must increase, or restart at 1 for a new dialogue."
            )
        previous_turn_number = turn_number
        if persona_match := PERSONA_LINE.match(text.lstrip()):
            if persona_match[1].lower() == "your":
                persona.append(persona_match[2])
            continue
        context, *fields = text.split("\t")
        if not fields or any(map(str.strip, fields[3:])):
            raise InputError(
                f"{path}, line {line_number}: has {len(fields)} tab(s). Expected these tab-separated fields: "
                "context, response, and optionally reward and candidates."
            )
        examples.append((context, fields[0], fields[2].split("|") if len(fields) > 2 and fields[2] else []))
    if examples:
        yield _build_dialogue(persona, examples)


def _parse_json(document: Any, path: Path) -> Iterator[Dialogue]:
    groups: list[tuple[str | None, Any]] = [(None, document if isinstance(document, list) else [document])]
    if isinstance(document, dict) and all(name.lower() in SPLIT_BY_ALIAS for name in document):
        groups = [(SPLIT_BY_ALIAS[name.lower()], entries) for name, entries in document.items()]
    for split, entries in groups:
        for dialogue_number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1):
            try:
                parse_entry = _parse_hugging_face_entry if "utterances" in entry else _parse_xpersona_entry
                yield parse_entry(entry, split)
            except (KeyError, TypeError, ValueError, IndexError) as error:
                cause = f"the key {error} is missing" if isinstance(error, KeyError) else str(error)
                raise InputError(
                    f"{path}, dialogue {dialogue_number}{f' of {split}' if split else ''}: {cause}. Expected "
                    '"personality" and "utterances" with "history" and "candidates" (Hugging Face), '
                    'or "persona" and a "dialogue" of [context, response] pairs (XPersona).'
                ) from None


def _validate_strings(value: Any, name: str, min_count: int = 0) -> list[str]:
    is_list = isinstance(value, list) and len(value) >= min_count
    if not (is_list and all(isinstance(item, str) for item in value)):
        raise ValueError(f"{name} is not a list of {f'at least {min_count} ' if min_count else ''}strings")
    return value


def _parse_hugging_face_entry(entry: Any, split: str | None) -> Dialogue:
    examples: list[_Example] = []
    for utterance in entry["utterances"]:
        history, candidates = (_validate_strings(utterance[key], key, 1) for key in ("history", "candidates"))
        if len(history) > 2 * len(examples) + 1:
            raise ValueError("a history contains turns that are in no earlier utterance")
        examples.append((history[-1], candidates[-1], candidates))
    return _build_dialogue(_validate_strings(entry["personality"], "personality"), examples, split)


def _parse_xpersona_entry(entry: Any, split: str | None) -> Dialogue:
    pairs = (_validate_strings(pair, "a turn of the dialogue", 2) for pair in entry["dialogue"])
    examples: list[_Example] = [(context, response, []) for context, response in pairs]
    return _build_dialogue(_validate_strings(entry["persona"], "persona"), examples, split)
