"""`--encoder-embed-path`: initial token embeddings from a text file in word2vec's format."""

import torch
from fairseq.data import Dictionary
from torch import Tensor

from divgen_fairseq.errors import InputError


@torch.no_grad()
def load_text_embeddings(path: str, dictionary: Dictionary, weight: Tensor) -> None:
    """Overwrite the embedding of each dictionary token that the file lists.

    Args:
        path: UTF-8 file with an optional header line, then a token and its `embed_dim` values on each line.
        dictionary: Maps tokens to rows of `weight`. Other tokens in the file are skipped.
        weight: [vocab_size, embed_dim], modified in place.
    """
    embedding_dim, loaded_count = weight.size(1), 0
    try:
        with open(path, encoding="utf-8-sig") as file:
            for line_number, line in enumerate(file, 1):
                token, *values = line.rstrip().split(" ")
                if not line.strip() or (line_number == 1 and len(values) < 2):  # blank, or the header
                    continue
                location = f"--encoder-embed-path: {path}, line {line_number}"
                if len(values) != embedding_dim:
                    raise InputError(
                        f"{location} has {len(values)} values, but --decoder-embed-dim is {embedding_dim}. "
                        "Use embeddings of that size."
                    )
                if token in dictionary:
                    weight[dictionary.index(token)] = _parse_vector(values, location)
                    loaded_count += 1
    except OSError as error:
        raise InputError(f"--encoder-embed-path: cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(
            f"--encoder-embed-path: {path} is not UTF-8 text. For a checkpoint, use --token-table-from."
        ) from error
    if not loaded_count:
        raise InputError(
            f"--encoder-embed-path: {path} has no token of the dictionary. "
            "Use embeddings that were trained with the same subwords."
        )


def _parse_vector(values: list[str], location: str) -> Tensor:
    message = f"{location} has a value that is not a finite number. Correct or remove that line."
    try:
        vector = torch.tensor([float(value) for value in values])
    except ValueError:
        raise InputError(message) from None
    if not vector.isfinite().all():
        raise InputError(message)
    return vector
