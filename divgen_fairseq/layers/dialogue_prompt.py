"""TransferTransfo's input sequence and its embedding.

    <s> persona  <speaker2> turn  <speaker1> turn  ...  <speaker2> context  <speaker1> response </s>

The prompt is everything before the last <speaker1>. The context is the utterance that the model responds to.
"""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from divgen_fairseq.kernels.dropout import dropout
from divgen_fairseq.kernels.linear import get_compute_dtype


class SpecialTokenIds(NamedTuple):
    """The ids of the special tokens."""

    bos: int
    pad: int
    eos: int
    self_speaker: int  # <speaker1>
    partner_speaker: int  # <speaker2>


class DialoguePrompt(NamedTuple):
    """A batch of prompts.

    Attributes:
        tokens: [batch, length], right-padded.
        segment_ids: [batch, length], 0 in the persona, 1 in the history, and 2 in the context and padding.
        truncated_count: Number of prompts that were truncated.
    """

    tokens: Tensor
    segment_ids: Tensor
    truncated_count: int


def build_prompt(
    context: Tensor,
    history: Tensor | None,
    persona: Tensor | None,
    special_ids: SpecialTokenIds,
    max_length: int,
) -> DialoguePrompt:
    """Concatenate the persona, history and context of each example.

    Truncation removes the oldest history turns first, then the end of the persona, then the start of the
    context. Each input utterance ends in EOS, and an absent one consists of padding.

    Args:
        context: [batch, length].
        history: [batch, turns, length], oldest turn first.
        persona: [batch, sentences, length].
        special_ids: The ids of the special tokens.
        max_length: Maximum number of tokens in a prompt.
    """
    bos, pad, eos, self_speaker, partner_speaker = special_ids

    def strip_utterances(batch: Tensor | None) -> list[list[list[int]]]:
        """Remove absent utterances, padding and EOS."""
        if batch is None:
            return [[] for _ in range(len(context))]
        return [
            [
                [token for token in utterance if token not in (pad, eos)]
                for utterance in utterances
                if eos in utterance
            ]
            for utterances in batch.tolist()
        ]

    token_budget = max_length - 2  # excluding BOS and the context's speaker token
    prompts, segment_boundaries, truncated_count = [], [], 0
    for persona_sentences, history_utterances, (context_ids,) in zip(
        strip_utterances(persona), strip_utterances(history), strip_utterances(context[:, None]), strict=True
    ):
        turns = [
            [self_speaker if (len(history_utterances) - index) % 2 else partner_speaker, *utterance]
            for index, utterance in enumerate(history_utterances)
        ]
        persona_ids = list(chain(*persona_sentences))
        truncated_count += len(persona_ids) + sum(map(len, turns)) + len(context_ids) > token_budget
        context_ids = context_ids[-token_budget:]
        persona_ids = persona_ids[: token_budget - len(context_ids)]
        while len(persona_ids) + sum(map(len, turns)) + len(context_ids) > token_budget:
            del turns[0]
        prompts.append([bos, *persona_ids, *chain(*turns), partner_speaker, *context_ids])
        segment_boundaries.append((1 + len(persona_ids), len(prompts[-1]) - len(context_ids) - 1))
    length = max(map(len, prompts))
    tokens = context.new_tensor([prompt + [pad] * (length - len(prompt)) for prompt in prompts])
    positions = torch.arange(length, device=context.device)
    segment_ids = (positions[:, None] >= context.new_tensor(segment_boundaries)[:, None]).sum(2)
    return DialoguePrompt(tokens, segment_ids, truncated_count)


def append_responses(
    prompts: Tensor, responses: Tensor, special_ids: SpecialTokenIds
) -> tuple[Tensor, Tensor]:
    """Append all candidate responses to their prompt, each after the model's speaker token.

    Args:
        prompts: [batch, prompt_length].
        responses: [batch, candidates, response_length]. An absent candidate consists of padding.
        special_ids: The ids of the special tokens.

    Returns:
        The tokens [batch, prompt_length + candidates * (1 + response_length)], with all padding retained,
        and their candidate ids in the same shape: 0 in the prompt, then 1 to `candidates`.
    """
    is_absent = responses[:, :, :1] == special_ids.pad
    turns = F.pad(responses, (1, 0), value=special_ids.self_speaker).masked_fill(is_absent, special_ids.pad)
    candidate_ids = torch.arange(1, turns.size(1) + 1, device=turns.device).repeat_interleave(turns.size(2))
    tokens = torch.cat([prompts, turns.flatten(1)], 1)
    return tokens, F.pad(candidate_ids, (prompts.size(1), 0)).expand_as(tokens)


@dataclass(frozen=True)
class SpeakerEmbedding:
    """Sums the embeddings of a token, of its speaker token and of its position.

    Attributes:
        is_response_only: Whether the inputs are a search's decoder inputs. These start with EOS instead of
            the speaker token, and may arrive one token per call.
    """

    embed_tokens: nn.Embedding
    embed_positions: nn.Embedding
    special_ids: SpecialTokenIds
    dropout_rate: float
    is_response_only: bool = False

    def __call__(self, tokens: Tensor, positions: Tensor, max_length: int) -> Tensor:
        """Embed packed tokens.

        Args:
            tokens: [tokens], complete sequences in order, unless `is_response_only`.
            positions: [tokens]. Positions beyond `embed_positions` use its last embedding.
            max_length: Unused; part of the `EmbeddingFunction` signature.

        Returns:
            [tokens, hidden_size], in the compute dtype.
        """
        bos, _, eos, self_speaker, partner_speaker = self.special_ids
        if self.is_response_only:
            speakers = torch.full_like(tokens, self_speaker)
            tokens = tokens.masked_fill(tokens == eos, self_speaker)
        else:
            is_turn_start = (tokens == bos) | (tokens == self_speaker) | (tokens == partner_speaker)
            turn_starts = (torch.arange(len(tokens), device=tokens.device) * is_turn_start).cummax(0).values
            speakers = torch.where(tokens[turn_starts] == partner_speaker, partner_speaker, self_speaker)
        # One lookup for both, since each lookup allocates a gradient of the full embedding matrix.
        states = self.embed_tokens(torch.stack([tokens, speakers])).sum(0)
        states = states + self.embed_positions(positions.clamp(max=self.embed_positions.num_embeddings - 1))
        return dropout(states.to(get_compute_dtype(states)), self.dropout_rate)
