"""`--repeat-suppressor`: the ITF poster's repetition suppressor."""

import torch
from torch import Tensor

from divgen_fairseq.decoding.processors.base import LogitsProcessor, Option, Stage
from divgen_fairseq.decoding.processors.registry import register_processor


@register_processor
class RepetitionSuppressor(LogitsProcessor):
    """Divides the logit of a token that was generated n times by (1 + n) ** `strength`.

    A negative logit is left unchanged, since dividing would raise it.
    """

    stage = Stage.LOGITS
    requires_raw_logits = True
    options = (
        Option(
            "repeat_suppressor",
            0.0,
            "divide the logit of a token generated n times by (1 + n) ** this; 0 is off",
        ),
    )

    def __init__(self, strength: float) -> None:
        self._strength = strength

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        generated_tokens = tokens[:, 1:]
        ones = torch.ones_like(generated_tokens, dtype=torch.int16)
        counts = ones.new_zeros(scores.shape).scatter_add_(1, generated_tokens, ones)
        logits = scores.gather(1, generated_tokens)
        divisors = (1.0 + counts.gather(1, generated_tokens)) ** self._strength
        suppressed_logits = torch.minimum(logits, logits / divisors).to(scores.dtype)
        rows = torch.arange(len(scores), device=scores.device)[:, None]
        # In bf16, scatter_ would copy the entire tensor.
        return scores.index_put_((rows, generated_tokens), suppressed_logits)
