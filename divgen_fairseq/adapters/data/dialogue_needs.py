"""The specification of the optional dialogue inputs that a model consumes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

_OPTIONAL_INPUTS = ("history", "persona", "distractors")


class DialogueNeeds(NamedTuple):
    """The inputs that a model requests, besides the context, through its `dialogue_needs` attribute.

    Each of `history`, `persona` and `distractors` adds a [batch, utterances, length] tensor of that name to
    `net_input`. An utterance ends in EOS and is right-padded. A missing utterance is all padding.

    Attributes:
        history: The maximum number of turns before the context, in chronological order. The last of them
            is by the responding speaker.
        persona: Whether to add the sentences that describe the responding speaker.
        distractors: The number of negative candidates in training. If it is positive, evaluation adds all
            stored distractors. Decoding uses none.
        one_sequence: Whether the model concatenates all inputs. Batches are then sized and sorted by the
            total length.
    """

    history: int = 0
    persona: bool = False
    distractors: int = 0
    one_sequence: bool = False

    @classmethod
    def from_model(cls, model: Any) -> "DialogueNeeds":
        """Return a model's specification.

        Args:
            model: Any model. One without `dialogue_needs` requests no optional input.
        """
        return getattr(model, "dialogue_needs", cls())

    @classmethod
    def merge_needs(cls, input_specs: Iterable["DialogueNeeds"]) -> "DialogueNeeds":
        """Return the smallest specification that covers several others.

        Args:
            input_specs: At least one specification, such as those of an ensemble's models.
        """
        return cls(*map(max, zip(*input_specs, strict=True)))

    def select_decoding_inputs(self, net_input: dict[str, Tensor], pad_id: int) -> dict[str, Tensor]:
        """Return the inputs that this model consumes in decoding.

        Args:
            net_input: The inputs of a batch, which may have been collated for an ensemble.
            pad_id: The padding token. A requested input that is missing becomes [batch, 1, 1] padding.
        """
        inputs = {name: value for name, value in net_input.items() if name not in _OPTIONAL_INPUTS}
        padding = net_input["src_tokens"].new_full((len(net_input["src_tokens"]), 1, 1), pad_id)
        if self.history:
            inputs["history"] = net_input.get("history", padding)[:, -self.history :]
        if self.persona:
            inputs["persona"] = net_input.get("persona", padding)
        return inputs
