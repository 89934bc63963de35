"""The temperature and top-k filter that the RRM authors' beam search applies to its first hypothesis only."""

import math

import torch
from torch import Tensor


class FirstHypothesisFilter:
    """One decoding step of the filter. The other hypotheses keep the model's distribution."""

    def __init__(self, log_probs: Tensor, top_k: int, temperature: float) -> None:
        """Apply `temperature` in place, and normalize over the `top_k` most probable tokens.

        Args:
            log_probs: [batch, beam, vocab] log-probabilities, before any ban or penalty.
            top_k: The number of tokens that each sentence's first hypothesis may continue with.
            temperature: The divisor of that hypothesis's logits.
        """
        first_log_probs = log_probs[:, 0].div_(temperature)
        top_values = first_log_probs.topk(min(top_k, log_probs.size(2))).values
        self._is_excluded = first_log_probs < top_values[:, -1:]
        first_log_probs -= top_values.logsumexp(1, keepdim=True)

    def mask_tokens(self, log_probs: Tensor) -> None:
        """Mask the tokens outside the top k in place, except where bans or a prefix leave no other token.

        Args:
            log_probs: [batch, beam, vocab] log-probabilities, after bans and penalties.
        """
        first_log_probs = log_probs[:, 0]
        masked_log_probs = first_log_probs.masked_fill(self._is_excluded, -math.inf)
        has_token = masked_log_probs.amax(1, keepdim=True) > -math.inf
        first_log_probs.copy_(torch.where(has_token, masked_log_probs, first_log_probs))
