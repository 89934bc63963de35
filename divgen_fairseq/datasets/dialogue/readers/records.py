"""Converts JSON values and table rows to dialogues."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile, groupby, islice
from pathlib import Path
from typing import Any

from divgen_fairseq.datasets.dialogue.readers.tables import (
    COLUMN_HINT,
    RESPONSE_NAMES,
    Columns,
    find_columns,
)
from divgen_fairseq.datasets.dialogue.readers.text import TextExample, merge_examples, split_turns
from divgen_fairseq.datasets.dialogue.schema import Dialogue
from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.records import Record, format_columns, iter_json_lines, parse_json_array
from divgen_fairseq.fileio.text import iter_lines

_TURN_LIST_KEYS = ("turns", "utterances", "messages", "dialogue", "dialog", "conversation", "conversations")
_TEXT_KEYS = ("content", "text", "value", "utterance", "message")
_SPEAKER_KEYS = (
    *("role", "speaker", "speaker_id", "from", "interlocutor_id", "author", "author_id", "user", "user_id"),
    *("sender", "sender_id", "senderid", "sender_name", "username", "name"),
)
_ASSISTANT_ROLES, _USER_ROLES = {"assistant", "gpt", "bot", "chatbot"}, {"user", "human"}
_SYSTEM_ROLES, _TOOL_ROLES = {"system", "developer"}, {"tool", "function", "function_call", "observation"}
_ROLES = _ASSISTANT_ROLES | _USER_ROLES | _SYSTEM_ROLES | _TOOL_ROLES
_SPEAKER_ID = re.compile(rf"[A-Z]{{1,2}}|[\w-]*\d|(?i:{'|'.join(_ROLES)})", re.ASCII)
_SERIALIZED_LIST = re.compile(r"""\[[\s\[{]*(["'].*["'][\s\]}]*)?\]""", re.DOTALL)
_SPEAKER_NAME = re.compile(r"[^\s?!。？！]{1,40}( [^\s?!]+){0,3}(?<!\.)")

# The first item of each two-item turn, for each dialogue, keyed by how it was parsed:
# as a "speaker" in [speaker, text], or as a "context" in [context, response].
type _Labels = dict[str, list[list[str]]]


def iter_json_records(path: Path) -> Iterable[Record]:
    """Return the records of a JSON file.

    Args:
        path: A JSON Lines file, or a file that contains one multi-line array of records.
    """
    lines = iter_lines(path)
    first_lines = list(islice(lines, 20))
    if next(filter(None, map(str.strip, first_lines)), "]").endswith(("]", "}")):
        return iter_json_lines(chain(first_lines, lines), str(path))
    records = parse_json_array([*first_lines, *lines], str(path))
    values = [record.value for record in records]
    is_ambiguous = all(isinstance(value, list) and _is_message(value) for value in values)
    return [Record(1, values)] if is_ambiguous else records


def convert_records(records: Iterable[Record], path: Path, columns: Columns) -> Iterator[Dialogue]:
    """Yield the dialogues in a file's records.

    Args:
        records: JSON values, or table rows as dictionaries.
        path: The file, for error messages.
        columns: The context and response fields of a record.
    """
    labels: _Labels = {"speaker": [], "context": []}

    def parse_records() -> Iterator[Any]:
        for line_number, value in records:
            try:
                yield from _parse_record(value, columns, labels)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, line {line_number}: {error}") from None

    for record_type, group in groupby(parse_records(), type):
        yield from merge_examples(group) if record_type is TextExample else group  # noqa: B031
    for expected_kind, labels_by_dialogue in labels.items():
        if labels_by_dialogue and (detected_kind := _classify_labels(labels_by_dialogue)) != expected_kind:
            raise InputError(
                f"{path}: a two-item turn must start with a {expected_kind} here, but first items such as "
                f"{labels_by_dialogue[0][0][:40]!r} may be a {detected_kind}. Write each dialogue as one "
                'flat list per line, or each turn as {"speaker": ..., "text": ...}.'
            )


def _classify_labels(labels_by_dialogue: list[list[str]]) -> str:
    """Return "speaker" for ids and names that recur within a dialogue, and otherwise "context"."""
    counts = Counter(chain.from_iterable(labels_by_dialogue))
    has_names = len(counts) <= 2 or any(len(set(labels)) < len(labels) for labels in labels_by_dialogue)
    speaker_count = sum(
        count
        for label, count in counts.items()
        if _SPEAKER_ID.fullmatch(label) or (has_names and count > 1 and _SPEAKER_NAME.fullmatch(label))
    )
    return "speaker" if 2 * speaker_count > counts.total() else "context"


def _parse_record(record: Any, columns: Columns, labels: _Labels) -> Iterator[Any]:
    fields = _get_fields(record)
    turn_lists = [value for value in (record, *map(fields.get, _TURN_LIST_KEYS)) if isinstance(value, list)]
    is_nested = isinstance(record, list) and all(isinstance(item, list | dict) for item in record)
    if is_nested and (any(columns) or not all(map(_is_message, record))):  # An array of records.
        for item in record:
            yield from _parse_record(item, columns, labels)
    elif turn_lists and not any(columns):
        if first_items := _get_first_items(turn_lists[0]):
            labels["speaker"].append(first_items)
        yield _build_dialogue(list(map(_parse_message, turn_lists[0])))
    elif column_keys := find_columns(tuple(fields), columns):
        yield _build_example(fields, *column_keys, labels)
    else:
        raise ValueError(
            'expected a list of turns, alone or under "messages", or one context and one response, but the '
            f"columns are: {format_columns(list(fields)) or 'none'}. {COLUMN_HINT}"
        )


def _get_first_items(turns: list[Any]) -> list[str]:
    return [str(turn[0]) for turn in turns if isinstance(turn, list) and turn]


def _get_fields(record: Any) -> dict[str, Any]:
    return {key.lower(): value for key, value in record.items()} if isinstance(record, dict) else {}


def _build_example(
    fields: dict[str, Any], context_key: str, response_key: str, labels: _Labels
) -> TextExample:
    history = _parse_context(fields.get("history") if context_key != "history" else None, True, labels)
    context = _parse_context(fields[context_key], context_key == "history", labels)
    if context_key == "instruction" and response_key != "input":
        context = [" ".join([*context, _get_text(fields.get("input"))])]
    return TextExample([*history, *(context or [""])], _get_text(fields[response_key]))


def _parse_context(value: Any, is_history: bool, labels: _Labels) -> list[str]:
    if isinstance(value, str) and _SERIALIZED_LIST.fullmatch(value):
        value = next(iter_json_lines([value], f"the list {value[:40]}")).value
    if not isinstance(value, list):
        return split_turns(_get_text(value)) if value not in (None, "") else []
    messages = list(map(_parse_message, value))
    first_items = _get_first_items(value)
    has_ids = len(set(first_items)) > 1 and all(map(_SPEAKER_ID.fullmatch, first_items))
    has_contexts = is_history and not (has_ids or _ROLES.issuperset(map(str.lower, first_items)))
    if first_items:
        labels["context" if has_contexts else "speaker"].append(first_items)
    if not has_contexts:
        return list(_build_dialogue(messages).turns)
    return [text for message in messages for text in message if text is not None]  # [context, response]


def _is_message(value: Any) -> bool:
    if isinstance(value, dict):
        keys = _get_fields(value).keys()
        return bool(keys & {*_TEXT_KEYS, "tool_calls"}) and not keys & {*_TURN_LIST_KEYS, *RESPONSE_NAMES}
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str | int)


def _parse_message(value: Any) -> tuple[str | None, str]:
    """Return the speaker, or None, and the text."""
    if value is None or isinstance(value, str):
        return None, value or ""
    if not _is_message(value):
        raise ValueError(
            'a turn must be a string, [speaker, text] or {"role": ..., "content": ...}, but is '
            + json.dumps(value, ensure_ascii=False)[:60]
        )
    if isinstance(value, list):
        return str(value[0]), _get_text(value[1])
    fields = _get_fields(value)
    speaker = next((str(fields[key]) for key in _SPEAKER_KEYS if fields.get(key) is not None), None)
    return speaker, _get_text(next((fields[key] for key in _TEXT_KEYS if key in fields), None))


def _get_text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):  # Multimodal.
        return " ".join(part["text"] for part in content if isinstance(part.get("text"), str))
    raise ValueError(f"a turn's text must be a string, but is {json.dumps(content, ensure_ascii=False)[:60]}")


def _build_dialogue(messages: list[tuple[str | None, str]]) -> Dialogue:
    """Join each speaker's consecutive messages. If there is an assistant, only its turns are responses."""
    roles = [(speaker or "").strip().lower() for speaker, _ in messages]
    other_roles = set(roles) - _USER_ROLES - _SYSTEM_ROLES - _TOOL_ROLES
    assistant_roles = _ASSISTANT_ROLES & other_roles or (other_roles if _USER_ROLES & set(roles) else set())
    # In task-oriented corpora, which have no assistant, "system" is a speaker.
    is_system_speaker = not assistant_roles and _SYSTEM_ROLES & set(
        dropwhile(_SYSTEM_ROLES.__contains__, roles)
    )
    persona: list[str] = []
    turns: list[list[str]] = []
    response_indices, previous_speaker = [], None
    for role, (speaker, text) in zip(roles, messages, strict=True):
        if role in _TOOL_ROLES or (role in _SYSTEM_ROLES and not is_system_speaker):
            if role in _SYSTEM_ROLES and text and not turns:
                persona.append(text)
        elif speaker is not None and speaker == previous_speaker:
            turns[-1].append(text)
        else:
            if turns and (role in assistant_roles or not assistant_roles):
                response_indices.append(len(turns))
            turns.append([text])
            previous_speaker = speaker
    return Dialogue([" ".join(filter(None, parts)) for parts in turns], response_indices, persona)
