"""Dialogue state across decoding batches: for `fairseq-interactive`, and for prepared dialogues."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from fairseq.data import data_utils
from torch import Tensor

from divgen_fairseq.adapters.data.dialogue_needs import DialogueNeeds
from divgen_fairseq.datasets.dialogue.readers.personachat import PERSONA_LINE, strip_silence_token
from divgen_fairseq.tokenization.dictionary import PAD_ID

logger = logging.getLogger(__name__)

TokenIds = list[int]


class GeneratedResponseStore:
    """The responses generated so far in each prepared dialogue, by speaker and turn.

    The model's input is the corpus's history, but repetition is measured against its generated responses.
    """

    def __init__(self) -> None:
        self._responses: dict[int, dict[int, TokenIds]] = defaultdict(dict)
        self._batch_keys: list[tuple[int, int]] = []

    def add_dialogue_state(self, sample: dict) -> dict:
        """Return a copy of a batch with each speaker's earlier responses.

        Args:
            sample: A batch of `DialogueDataset`, with `speaker` and `turn` of shape [batch_size].
        """
        self._batch_keys = list(zip(sample["speaker"].tolist(), sample["turn"].tolist(), strict=True))
        earlier_responses = [
            [response for earlier_turn, response in self._responses[speaker].items() if earlier_turn < turn]
            for speaker, turn in self._batch_keys
        ]
        return {**sample, "earlier_responses": earlier_responses}

    def add_responses(self, responses: Sequence[TokenIds]) -> None:
        """Store the output for the batch that was last passed to `add_dialogue_state`.

        Args:
            responses: The best hypothesis of each example.
        """
        for (speaker, turn), response in zip(self._batch_keys, responses, strict=True):
            self._responses[speaker][turn] = response


@dataclass
class _DialogueState:
    persona: list[TokenIds] = field(default_factory=list)
    turns: list[TokenIds] = field(default_factory=list)
    context_count: int = 0  # includes contexts that have no response yet


class _Context(NamedTuple):
    line_index: int
    tokens: TokenIds
    dialogue: _DialogueState
    persona: tuple[TokenIds, ...]
    turn_index: int


class ChatSession:
    """The dataset and batch iterator of `fairseq-interactive`, which otherwise decodes lines independently.

    fairseq passes only a batch's source to the search, so this object stores the history and the persona.

    Args:
        input_spec: The optional inputs that the models consume.
        default_persona: The sentences of `--persona`, for dialogues without persona lines.
    """

    def __init__(self, input_spec: DialogueNeeds, default_persona: Sequence[TokenIds]) -> None:
        self._input_spec, self._default_persona = input_spec, default_persona
        self._dialogue = _DialogueState()
        self._contexts: list[_Context] = []
        self._batches: list[list[_Context]] = []
        self._current_batch: list[_Context] = []
        self.constraints: Tensor | None = None

    def read_buffer(self, lines: Sequence[str], encode: Callable[[str], TokenIds]) -> None:
        """Parse one buffer of input.

        Args:
            lines: Contexts, persona lines, and empty lines, which start a new dialogue.
            encode: Maps text to token ids that end in EOS.
        """
        self._contexts = []
        for line_index, line in enumerate(lines):
            line, dialogue = line.lstrip("\ufeff").strip(), self._dialogue
            if not line:
                if dialogue.context_count or dialogue.persona:
                    logger.info("starting a new dialogue")
                self._dialogue = _DialogueState()
            elif match := PERSONA_LINE.match(line):
                if match[1].lower() != "your" or not self._input_spec.persona:
                    logger.warning(f"ignoring '{match[1]} persona:' line: the model has no such input")
                elif match[2].strip():
                    dialogue.persona.append(encode(match[2]))
            else:
                persona = tuple(dialogue.persona or self._default_persona)
                tokens = encode(strip_silence_token(line))
                self._contexts.append(_Context(line_index, tokens, dialogue, persona, dialogue.context_count))
                dialogue.context_count += 1

    def build_batches(self, max_tokens: int | None, max_sentences: int | None, max_length: int) -> None:
        """Batch the buffer by turn index, because each context depends on its dialogue's previous response.

        Args:
            max_tokens: Maximum tokens in a batch. A longer context forms a batch by itself.
            max_sentences: Maximum contexts in a batch.
            max_length: Maximum tokens in a context. A longer one is truncated on the left.
        """
        contexts = sorted(self._contexts, key=lambda context: (context.turn_index, -len(context.tokens)))
        for context in contexts:
            if len(context.tokens) > max_length:
                logger.warning(
                    f"truncating a line of {len(context.tokens):,} tokens to its last {max_length:,}"
                )
                del context.tokens[:-max_length]
        self._batches = []
        for _, group in groupby(contexts, key=lambda context: context.turn_index):
            turn_contexts = list(group)
            sizes = np.array([len(context.tokens) for context in turn_contexts], dtype=np.int64)
            sizes = sizes.clip(max=max_tokens or max_length)
            batches = data_utils.batch_by_size(np.arange(len(sizes)), None, sizes, max_tokens, max_sentences)
            self._batches += [[turn_contexts[index] for index in batch] for batch in batches]

    def next_epoch_itr(self, shuffle: bool = False) -> Iterator[dict[str, Any]]:
        for batch in self._batches:
            self._current_batch = batch
            ids = torch.tensor([context.line_index for context in batch])
            src_tokens = _pad_utterances([[context.tokens] for context in batch])[:, 0]
            yield {
                "id": ids,
                "net_input": {"src_tokens": src_tokens, "src_lengths": (src_tokens != PAD_ID).sum(1)},
                "constraints": None if self.constraints is None else self.constraints[ids],
            }

    def add_dialogue_state(self, sample: dict) -> dict:
        """Return a copy of a batch with each dialogue's history, persona and earlier responses.

        Args:
            sample: The batch that `next_epoch_itr` yielded last.
        """
        net_input, batch = dict(sample["net_input"]), self._current_batch
        device = net_input["src_tokens"].device
        if turn_count := self._input_spec.history:
            reversed_turns = [context.dialogue.turns[: -turn_count - 1 : -1] for context in batch]
            net_input["history"] = _pad_utterances(reversed_turns).flip(1).to(device)
        if self._input_spec.persona:
            net_input["persona"] = _pad_utterances([context.persona for context in batch]).to(device)
        earlier_responses = [context.dialogue.turns[1::2] for context in batch]
        return {**sample, "net_input": net_input, "earlier_responses": earlier_responses}

    def add_responses(self, responses: Sequence[TokenIds]) -> None:
        """Append the current batch's contexts and responses to their dialogues.

        Args:
            responses: The best hypothesis of each context.
        """
        for context, response in zip(self._current_batch, responses, strict=True):
            context.dialogue.turns += [context.tokens, response]


def add_persona(sample: dict, persona: Sequence[TokenIds]) -> dict:
    """Return a copy of a batch whose input has `persona`, of shape [batch_size, sentence_count, length].

    Args:
        sample: A batch with `src_tokens`.
        persona: The sentences, which are the same for every example.
    """
    src_tokens = sample["net_input"]["src_tokens"]
    personas = _pad_utterances([persona] * len(src_tokens)).to(src_tokens.device)
    return {**sample, "net_input": {**sample["net_input"], "persona": personas}}


def _pad_utterances(examples: Sequence[Sequence[TokenIds]]) -> Tensor:
    """Return token ids of shape [batch_size, utterance_count, length]. Each dimension is at least 1."""
    max_length = max((len(tokens) for utterances in examples for tokens in utterances), default=1)
    padded = torch.full((len(examples), max(1, *map(len, examples)), max_length), PAD_ID)
    for example, utterances in zip(padded, examples, strict=True):
        for index, tokens in enumerate(utterances):
            example[index, : len(tokens)] = torch.tensor(tokens)
    return padded
