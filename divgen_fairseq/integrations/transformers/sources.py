"""Separates the text of an encoder input from its task prefix and special tokens."""

from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from divgen_fairseq.decoding.lexicon import Word
from divgen_fairseq.errors import InputError

_MAX_INFERRED_PREFIX_LENGTH = 12  # tokens


class Sources(NamedTuple):
    """A batch of encoder inputs."""

    tokens: Tensor
    """[batch, source_length] tokens of the text, padded on the right."""
    prefixes: list[Word]
    """The special tokens and the task prefix before each text."""
    suffix: Word
    """The special tokens that the tokenizer appends to every text."""


def split_sources(tokenizer: Any, input_ids: Tensor, prefix: str | None, infers_prefix: bool) -> Sources:
    """Split encoder inputs.

    Args:
        tokenizer: The tokenizer that made them.
        input_ids: [batch, source_length] token ids, padded on either side.
        prefix: The task prefix of every input, or None if it is unknown.
        infers_prefix: Whether an unknown prefix ends at an early colon. If not, it is empty.

    Raises:
        InputError: An input does not begin with `prefix`.
    """
    special_ids = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    prefix_ids = tokenizer.encode((prefix or "").rstrip(), add_special_tokens=False)
    prefix_ids = [token for token in prefix_ids if token not in special_ids]
    tokens, prefixes = torch.full(input_ids.shape, tokenizer.pad_token_id), []
    for index, padded_row in enumerate(input_ids.tolist()):
        row = [token for token in padded_row if token != tokenizer.pad_token_id]
        text = [token for token in row if token not in special_ids]
        if text[: len(prefix_ids)] != prefix_ids:
            raise InputError(f"input {index} does not begin with prefix={prefix!r}. Add it to every input.")
        prefix_length = len(prefix_ids)
        if prefix is None and infers_prefix:
            symbols = tokenizer.convert_ids_to_tokens(text[:_MAX_INFERRED_PREFIX_LENGTH])
            prefix_length = next((end for end, symbol in enumerate(symbols, 1) if symbol.endswith(":")), 0)
        prefixes.append((*takewhile(special_ids.__contains__, row), *text[:prefix_length]))
        tokens[index, : len(text) - prefix_length] = torch.tensor(text[prefix_length:])
    reversed_suffix = takewhile(special_ids.__contains__, reversed(tokenizer.encode("a")))
    return Sources(tokens, prefixes, tuple(reversed_suffix)[::-1])
