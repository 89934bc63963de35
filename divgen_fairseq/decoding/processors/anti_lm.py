"""`--mmi-lambda`: MMI-antiLM (Li et al. 2016), as the ITF poster uses it."""

import math
from typing import Self

from torch import Tensor

from divgen_fairseq.decoding.incremental.base import BeamReorder, IncrementalDecoder
from divgen_fairseq.decoding.processors.base import LogitsProcessor, Option, OptionValues, Stage
from divgen_fairseq.decoding.processors.context import BatchContext
from divgen_fairseq.decoding.processors.registry import register_processor
from divgen_fairseq.errors import InputError


@register_processor
class AntiLanguageModel(LogitsProcessor):
    """Subtracts a multiple of the logits that the same model outputs without a source.

    Args:
        unconditional_decoder: The model, started on sources that consist of EOS.
        weight: The multiple to subtract.
        max_steps: The number of initial steps in which to subtract it; 0 is all.
    """

    stage = Stage.CONTRAST
    options = (
        Option("mmi_lambda", 0.0, "MMI-antiLM: subtract this times the logits given no source; 0 is off"),
        Option(
            "mmi_steps",
            0,
            "apply --mmi-lambda only to this many initial tokens; 0 is no limit",
            below=math.inf,
            enables=False,
        ),
    )

    def __init__(self, unconditional_decoder: IncrementalDecoder, weight: float, max_steps: int = 0) -> None:
        self._unconditional_decoder: IncrementalDecoder | None = unconditional_decoder
        self._weight = weight
        self._max_steps = max_steps
        self._beam_size = 1

    @classmethod
    def validate_options(cls, values: OptionValues) -> None:
        if values["mmi_steps"] and not values["mmi_lambda"]:
            raise InputError(
                f"--mmi-steps={values['mmi_steps']} has no effect without MMI-antiLM. "
                "Also pass --mmi-lambda, such as 0.5."
            )

    @classmethod
    def from_options(cls, values: OptionValues, context: BatchContext) -> Self:
        assert context.start_decoder is not None
        decoder = context.start_decoder([(context.vocabulary.eos,)] * len(context.source_tokens))
        return cls(decoder, values["mmi_lambda"], values["mmi_steps"])

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        if self._unconditional_decoder is None:
            return scores
        prior_logits = self._unconditional_decoder.compute_logits(tokens.unflatten(0, (-1, self._beam_size)))
        if tokens.size(1) == self._max_steps:
            self._unconditional_decoder = None
        # A token with a logit of -inf would otherwise get inf - inf.
        return scores.float().sub_(prior_logits.nan_to_num_(neginf=0.0), alpha=self._weight)

    def reorder_state(self, reorder: BeamReorder) -> None:
        self._beam_size = reorder.beam_indices.size(1)
        if self._unconditional_decoder is not None:
            self._unconditional_decoder.reorder_state(reorder)
