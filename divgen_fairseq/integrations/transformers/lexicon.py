"""A transformers model's translations of single source words, cached while its weights are unchanged."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from divgen_fairseq.decoding.lexicon import Lexicon, Word

_CACHE: weakref.WeakKeyDictionary[Any, tuple[tuple, Lexicon]] = weakref.WeakKeyDictionary()


def get_lexicon(model: Any, suffix: Word, decoder_prompt: Word) -> Lexicon:
    """Return the model's lexicon, or a new one if the arguments or the weights have changed.

    Args:
        model: An encoder-decoder model.
        suffix: The special tokens that end an encoder input.
        decoder_prompt: The tokens that precede the first word of an output.
    """
    # An in-place update increases a tensor's version, and a conversion changes its address.
    weight_states = [
        (weight.data_ptr(), weight.is_inference() or weight._version) for weight in model.parameters()
    ]
    key = (suffix, decoder_prompt, model.training, weight_states)
    if model not in _CACHE or _CACHE[model][0] != key:
        # A strong reference from the cached value would keep the model alive.
        function = partial(_compute_first_log_probs, weakref.proxy(model), suffix, decoder_prompt)
        _CACHE[model] = key, Lexicon(function)
    return _CACHE[model][1]


def _compute_first_log_probs(model: Any, suffix: Word, decoder_prompt: Word, sources: list[Word]) -> Tensor:
    """Return the [sources, vocab] log-probabilities of the token after `decoder_prompt`."""
    rows = [torch.tensor(source + suffix) for source in sources]
    logits = model(
        input_ids=pad_sequence(rows, batch_first=True).to(model.device),
        attention_mask=pad_sequence(list(map(torch.ones_like, rows)), batch_first=True).to(model.device),
        decoder_input_ids=torch.tensor([decoder_prompt] * len(rows), device=model.device),
        use_cache=False,
    ).logits
    return logits[:, -1].float().log_softmax(-1)
