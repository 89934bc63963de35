"""Chooses the repeat penalty of a model and its input, when the caller has not."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

_TRANSLATION_MODEL_TYPES = ("fsmt", "m2m_100", "marian", "mbart", "nllb-moe", "seamless_m4t")
_SUMMARIZATION_NAME = re.compile("summar|(?:x|xl|sam|ml)sum|cnn", re.IGNORECASE)
_TRANSLATION_NAME = re.compile("translat|madlad|wmt", re.IGNORECASE)
# "translate English to German:", "Please translate this", or a target language tag such as "<2de>".
_TRANSLATION_INSTRUCTION = re.compile(r"\W*(?:\w+ ){0,2}translat(?:e|ion)\b|\s*<2\w+>", re.IGNORECASE)
_INSTRUCTION_LENGTH = 16  # tokens


def has_source_text(model: Any) -> bool:
    """Return whether `model` has an encoder that reads tokens."""
    return bool(model.config.is_encoder_decoder) and model.main_input_name == "input_ids"


def has_joined_vocabulary(model: Any) -> bool:
    """Return whether a token id has the same meaning in the encoder and the decoder of `model`."""
    config = model.config
    if config.model_type == "fsmt":
        return config.src_vocab_size == config.tgt_vocab_size
    return getattr(config, "share_encoder_decoder_embeddings", True)  # Marian


def infer_expectation(model: Any, tokenizer: Any, input_ids: Sequence[int]) -> str:
    """Return "source" if `model` is known to translate the padded source `input_ids`, or else "loops".

    The translation penalty harms other tasks, whereas the loop penalty is merely weaker on a translation.
    """
    name = PurePath(model.config.name_or_path).name
    if not (has_source_text(model) and has_joined_vocabulary(model)) or _SUMMARIZATION_NAME.search(name):
        return "loops"
    ignored_ids = (tokenizer.pad_token_id, tokenizer.bos_token_id)
    text = tokenizer.decode([token for token in input_ids if token not in ignored_ids][:_INSTRUCTION_LENGTH])
    is_translation = (
        model.config.model_type.startswith(_TRANSLATION_MODEL_TYPES)
        or _TRANSLATION_NAME.search(name)
        or _TRANSLATION_INSTRUCTION.match(text)
    )
    return "source" if is_translation else "loops"
