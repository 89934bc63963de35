"""`--max-len-a` and `--match-source-len` use the longest source of a batch, so output depends on the batch.

fairseq's search has one limit for a batch. If masking all tokens except EOS is guaranteed to finish a full
beam, each sentence is ended that way. Otherwise, as under a prefix or constraints, the sentences that reached
their limit are decoded again, in groups of equal limit.
"""

import copy
import math
from collections import defaultdict
from itertools import chain
from typing import Any

import torch
from fairseq.search import BeamSearch, DiverseBeamSearch, DiverseSiblingsSearch, Sampling, Search
from fairseq.sequence_generator import SequenceGenerator
from torch import Tensor

from divgen_fairseq.adapters.compat import wrap_attribute
from divgen_fairseq.adapters.generation.generator import compute_max_lengths

_MASKABLE_SEARCHES = (BeamSearch, DiverseBeamSearch, DiverseSiblingsSearch, Sampling)


class _LengthLimitedSearch(Search):
    """A wrapper of `search` that masks all tokens except EOS for each sentence at its maximum length."""

    def __init__(self, search: Search, generator: SequenceGenerator, max_lengths: list[int]) -> None:
        super().__init__(generator.tgt_dict)
        self.search, self.eos, self._max_lengths = search, generator.eos, torch.tensor(max_lengths)

    def step(self, step: int, lprobs: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
        """As `Search.step`, for [sentences, beam, vocabulary] `lprobs`."""
        rows = (self._max_lengths <= step).nonzero()[:, 0]
        lprobs[rows, :, : self.eos] = -math.inf
        lprobs[rows, :, self.eos + 1 :] = -math.inf
        return self.search.step(step, lprobs, *args)

    def prune_sentences(self, batch_idxs: Tensor) -> None:
        self._max_lengths = self._max_lengths[batch_idxs.cpu()]
        self.search.prune_sentences(batch_idxs)


def _select_rows(value: Any, rows: list[int], batch_size: int) -> Any:
    if isinstance(value, dict):
        return {name: _select_rows(item, rows, batch_size) for name, item in value.items()}
    return value[rows] if isinstance(value, Tensor) and value.shape[:1] == (batch_size,) else value


def _restore_columns(attention: Tensor, column_mask: Tensor) -> Tensor:
    """Pad [selected source positions, target length] `attention` to the length of `column_mask`."""
    if attention.dim() != 2 or len(attention) == len(column_mask) or len(attention) != column_mask.sum():
        return attention
    padded = attention.new_zeros(len(column_mask), attention.size(1))
    padded[column_mask] = attention
    return padded


def _generate_with_per_sentence_limits(
    generate: Any,
    generator: SequenceGenerator,
    sample: dict[str, Any],
    prefix_tokens: Tensor | None = None,
    constraints: Tensor | None = None,
    bos_token: int | None = None,
) -> list[list[dict[str, Tensor]]]:
    inputs = {"sample": sample, "prefix_tokens": prefix_tokens, "constraints": constraints}
    source, source_lengths = map(sample["net_input"].get, ("src_tokens", "src_lengths"))
    is_text = source is not None and source_lengths is not None and not source.is_floating_point()
    if not (is_text and source.dim() == 2 and (generator.max_len_a or generator.match_source_len)):
        return generate(generator, **inputs, bos_token=bos_token)
    max_lengths = compute_max_lengths(generator, source_lengths.tolist())
    batch_size, batch_limit = len(max_lengths), max(max_lengths)
    # Even n-gram blocking then leaves enough tokens to fill the beam.
    has_full_beam = min(max_lengths) > 0 and generator.vocab_size > batch_limit + 2 * generator.beam_size
    if type(generator.search) in _MASKABLE_SEARCHES and prefix_tokens is None and has_full_beam:
        generator_copy = copy.copy(generator)
        generator_copy._modules = dict(generator._modules)
        generator_copy.search = _LengthLimitedSearch(generator.search, generator, max_lengths)
        return generate(generator_copy, **inputs, bos_token=bos_token)

    def generate_rows(rows: list[int], max_length: int) -> list[list[dict[str, Tensor]]]:
        generator_copy = copy.copy(generator)
        generator_copy.max_len_a, generator_copy.max_len_b = 0, max_length
        subset = _select_rows(inputs, rows, batch_size)
        column_mask = source[rows].ne(generator.pad).any(0)  # an LSTM accepts no column of only padding
        subset["sample"]["net_input"]["src_tokens"] = source[rows][:, column_mask]
        subset_results = generate(generator_copy, **subset, bos_token=bos_token)
        for hypothesis in chain.from_iterable(subset_results):
            hypothesis["attention"] = _restore_columns(hypothesis["attention"], column_mask)
        return subset_results

    results: list[list[dict[str, Tensor]]] = [[] for _ in max_lengths]
    # Resampling only the long samples would bias sampling toward short ones.
    if not isinstance(generator.search, Sampling):
        results = generate_rows(list(range(batch_size)), batch_limit)

    rows_by_limit = defaultdict(list)
    for row, (hypotheses, max_length) in enumerate(zip(results, max_lengths, strict=True)):
        # Under --match-source-len every hypothesis must end at the limit.
        max_unaffected_length = max_length + int(generator.match_source_len)
        reached_limit = len(hypotheses) < generator.beam_size or any(
            len(hypothesis["tokens"]) > max_unaffected_length for hypothesis in hypotheses
        )
        if not hypotheses or (reached_limit and max_length < batch_limit):
            rows_by_limit[max_length].append(row)
    for max_length, rows in rows_by_limit.items():
        for row, hypotheses in zip(rows, generate_rows(rows, max_length), strict=True):
            results[row] = hypotheses
    return results


def install_patches() -> None:
    wrap_attribute(SequenceGenerator, "_generate", _generate_with_per_sentence_limits)
