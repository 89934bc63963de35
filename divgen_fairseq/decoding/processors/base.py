"""The interface between a decoding rule and a search."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from enum import IntEnum, auto
from typing import Any, ClassVar, Self

from torch import Tensor

from divgen_fairseq.decoding.candidates import Candidates
from divgen_fairseq.decoding.incremental.base import BeamReorder
from divgen_fairseq.decoding.processors.context import BatchContext

# Option values by option name. The value of an option with `choices` is a plain string.
OptionValues = Mapping[str, Any]


class Stage(IntEnum):
    """The order in which processors run, in every search. Those of one stage run in order of class name."""

    LOGITS = auto()
    """Changes one model's raw logits."""
    CONTRAST = auto()
    """Combines those logits with another distribution's. Temperature, softmax and ensembling follow."""
    BANS = auto()
    """Sets log-probabilities to -inf."""
    PENALTIES = auto()
    """Adds to log-probabilities."""
    CANDIDATES = auto()
    """Runs last, so that beam search can call `rescore_candidates` in place of the processor itself."""

    @property
    def is_per_model(self) -> bool:
        """Whether each model of an ensemble has its own instance of a processor of this stage."""
        return self <= Stage.CONTRAST


@dataclass(frozen=True)
class Option:
    """A processor's setting. It becomes a config field, a flag and a keyword of `from_pretrained`.

    Attributes:
        name: The field name. The flag has hyphens for its underscores.
        default: The default value. If it is None, the option is a float, or one of `choices`.
        help: The text for `--help`.
        choices: The valid values of a string option.
        at_least: The inclusive lower bound of a number.
        below: The exclusive upper bound of a number.
        enables: Whether a value other than 0 or None turns the processor on.
    """

    name: str
    default: float | str | None
    help: str
    _: KW_ONLY
    choices: tuple[str, ...] = ()
    at_least: float = 0
    below: float = 1000
    enables: bool = True


class LogitsProcessor:
    """A decoding rule for one batch. A subclass must implement only `__call__`.

    Attributes:
        options: The rule's settings.
        stage: When it runs, and therefore whether `scores` are logits or log-probabilities.
        dialogue_only: Whether only the dialogue task has its options.
        requires_raw_logits: Whether it is invalid for a model that outputs only log-probabilities.
        disables_early_stopping: Whether beam search should continue while an active hypothesis outscores
            all finished ones. fairseq's search ignores this.
        extra_candidate_count: Above 0, the class implements `rescore_candidates`, and beam search passes
            it this many more candidates than usual, since rescoring changes their order.
    """

    options: ClassVar[tuple[Option, ...]] = ()
    stage: ClassVar[Stage] = Stage.PENALTIES
    dialogue_only: ClassVar[bool] = False
    requires_raw_logits: ClassVar[bool] = False
    disables_early_stopping: bool = False
    extra_candidate_count: ClassVar[int] = 0

    @classmethod
    def is_enabled(cls, values: OptionValues) -> bool:
        """Return whether the option `values` turn the rule on."""
        return any(values[option.name] for option in cls.options if option.enables)

    @classmethod
    def validate_options(cls, values: OptionValues) -> None:
        """Raise `InputError` for an invalid combination of `values`, each of which is valid by itself."""

    @classmethod
    def from_options(cls, values: OptionValues, context: BatchContext) -> Self:
        """Build the processor for one batch. By default, its constructor takes the values of `options`.

        Args:
            values: The values of all options, including those of other processors.
            context: The batch and its vocabulary.
        """
        return cls(*(values[option.name] for option in cls.options))

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        """Adjust the scores of the next token. It is called once per step.

        Args:
            tokens: [batch * beam, length] tokens so far, beginning with the start token. The hypotheses of
                a sentence are adjacent, and beam is 1 in the first step.
            scores: [batch * beam, vocab] scores, which may be overwritten. Columns of -inf may follow the
                vocabulary.

        Returns:
            The adjusted scores, of the same shape.
        """
        raise NotImplementedError

    def rescore_candidates(self, tokens: Tensor, candidates: Candidates, log_probs: Tensor) -> Candidates:
        """Adjust only the top candidates: an optional, faster replacement for a step's `__call__`.

        Args:
            tokens: As for `__call__`.
            candidates: [batch, candidates] continuations. One with a score of -inf may have a token id
                beyond the vocabulary.
            log_probs: [batch, candidates] log-probability of each one's token.

        Returns:
            The candidates in the same order, with adjusted scores.
        """
        raise NotImplementedError

    def reorder_state(self, reorder: BeamReorder) -> None:
        """Reorder any per-hypothesis state by the beam indices in `reorder`, between two steps."""


def apply_processors(processors: Iterable[LogitsProcessor], tokens: Tensor, scores: Tensor) -> Tensor:
    """Apply `processors` in order. `tokens` and `scores` are as in `LogitsProcessor.__call__`."""
    for processor in processors:
        scores = processor(tokens, scores)
    return scores
