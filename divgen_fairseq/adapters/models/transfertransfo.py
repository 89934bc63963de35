"""TransferTransfo (Wolf et al. 2019), the RRM paper's dialogue model.

It is a pretrained GPT with a language modeling head and a next-utterance classification head.
"""

import math
from argparse import Namespace
from dataclasses import dataclass, field
from typing import Any, Optional

import torch
import torch.nn.functional as F
from fairseq.models import register_model
from omegaconf import DictConfig, OmegaConf, open_dict
from torch import Tensor, nn

from divgen_fairseq.adapters.data.dialogue_needs import DialogueNeeds
from divgen_fairseq.adapters.logged_metrics import LoggedMean, LoggedSum
from divgen_fairseq.adapters.models.base import (
    DivgenModel,
    DivgenModelConfig,
    RRMInput,
    convert_to_namespace,
    get_config_defaults,
    register_architecture,
    set_defaults,
)
from divgen_fairseq.adapters.models.fairseq_transformer import get_dropout_rate
from divgen_fairseq.adapters.models.gpt import GptDecoder, InferenceGpt, PromptEncoder
from divgen_fairseq.adapters.models.pretrained_weights import GptShape, load_pretrained_weights
from divgen_fairseq.adapters.options import check_number
from divgen_fairseq.errors import InputError
from divgen_fairseq.kernels.dropout import dropout
from divgen_fairseq.kernels.linear import get_compute_dtype
from divgen_fairseq.layers.dialogue_prompt import (
    append_responses,
)
from divgen_fairseq.layers.transformer import compute_candidate_states
from divgen_fairseq.losses import RRMHead
from divgen_fairseq.tokenization.pretrained import SELF_SPEAKER_TOKEN

_SEGMENT_COUNT, _CONTEXT_SEGMENT_ID = 3, 2  # see `DialoguePrompt.segment_ids`
_GOLD_CANDIDATE_ID = 1  # see `append_responses`
_LM_LOSS_WEIGHT = 2  # the next-utterance loss has weight 1


@dataclass
class TransferTransfoConfig(DivgenModelConfig):
    pretrained: Optional[str] = field(
        default=None,
        metadata={
            "help": "hub id or directory of a GPT-2 or OpenAI GPT (default: the one passed to divgen prepare)"
        },
    )
    context_turns: int = field(
        default=5,
        metadata={
            "help": "number of most recent utterances in the prompt, including the context (default: 5)"
        },
    )
    distractors: int = field(
        default=3,
        metadata={
            "help": "negative candidates per example for the next-utterance loss; 0 disables it (default: 3)"
        },
    )
    dropout: float = field(
        default=0.1,
        metadata={"help": "dropout probability of embeddings and sublayer outputs (default: 0.1)"},
    )
    attention_dropout: float = field(
        default=0.1, metadata={"help": "dropout probability of attention weights (default: 0.1)"}
    )


@register_model("transfertransfo")
class TransferTransfoModel(DivgenModel):
    """A GPT that generates a response, and scores the gold response against distractors.

    Args:
        args: The fields of `TransferTransfoConfig`.
        shape: The architecture of the pretrained model.
        task: The dialogue task.
    """

    config_class = TransferTransfoConfig
    supported_rrm_sources = ("full", "part", "divide")
    # Log keys: the number of truncated prompts, and the next-utterance loss and accuracy.
    logged_metrics = (
        LoggedSum("shortened"),
        LoggedMean("choice_loss", "nsentences", digits=3),
        LoggedMean("hits_at_1", "nsentences", digits=2),
    )

    def __init__(self, args: Namespace, shape: GptShape, task: Any) -> None:
        decoder = GptDecoder(args, shape, task.target_dictionary)
        super().__init__(PromptEncoder(decoder), decoder)
        self.dialogue_needs = DialogueNeeds(args.context_turns - 1, True, args.distractors, one_sequence=True)
        # The next-utterance classification head. The attribute name is a checkpoint key.
        self.choice_head: Any = None
        if args.distractors:
            self.choice_head = nn.Linear(shape.width, 1, bias=False)  # a bias would cancel in the softmax
            nn.init.normal_(self.choice_head.weight, std=0.02)

    @classmethod
    def build_model(cls, config: Any, task: Any) -> "TransferTransfoModel":
        args = convert_to_namespace(config)
        transfertransfo(args)
        _validate_args(args, task)
        if stored_shape := getattr(args, "pretrained_shape", None):  # fairseq will load a checkpoint next
            shape = GptShape(**stored_shape)
            model = cls(args, shape, task)
        else:
            _validate_criterion(args, config)
            model_name = args.pretrained or task.manifest["subwords"]["pretrained"]
            shape, weights = load_pretrained_weights(model_name, task.target_dictionary)
            model = cls(args, shape, task)
            for name, parameter in model.decoder.named_parameters():
                parameter.data = weights[name]
            _update_config(config, pretrained=model_name, pretrained_shape=shape._asdict())
        model.finish_building(args, task, shape.width)
        return model

    def build_rrm_head(self, hidden_size: int) -> nn.Module:
        """With `--rrm-source divide`, build one head each for the persona, the history and the context."""
        if self.rrm_source != "divide":
            return super().build_rrm_head(hidden_size)
        vocab_size = len(self.source_embedding_weight)
        return nn.ModuleList(RRMHead(hidden_size, vocab_size) for _ in range(_SEGMENT_COUNT))

    def get_rrm_inputs(self, net_input: dict[str, Tensor]) -> list[RRMInput]:
        """Select the prompt ("full"), the context ("part"), or each non-empty segment ("divide")."""
        tokens, segment_ids, _ = self.encoder.build_prompt(**net_input)
        pad = self.decoder.special_ids.pad
        if self.rrm_source != "divide":
            is_excluded = (segment_ids != _CONTEXT_SEGMENT_ID) & (self.rrm_source == "part")
            return [RRMInput(self.rrm_head, tokens.masked_fill(is_excluded, pad))]
        segments = torch.stack(
            [tokens.masked_fill(segment_ids != segment_id, pad) for segment_id in range(_SEGMENT_COUNT)]
        )
        has_tokens = (segments != pad).any(2)  # [segments, batch]
        return list(map(RRMInput, self.rrm_head, segments, has_tokens / has_tokens.sum(0)))

    def get_output_weight_for_loss(self, output_weight: Tensor) -> Tensor:
        """Center the weight unless the logits are computed in fp32."""
        with self.make_autocast_context():
            is_fp32 = get_compute_dtype(output_weight) == torch.float32
            return output_weight if is_fp32 else self.decoder.compute_centered_weight()

    def add_auxiliary_loss(self, loss: Tensor, logging_output: dict, extra: dict) -> tuple[Tensor, dict]:
        """Sum over examples the paper's loss: the weighted mean token loss plus the next-utterance loss."""
        batch_size = logging_output["nsentences"]
        loss = loss * (_LM_LOSS_WEIGHT * batch_size / logging_output["sample_size"])
        logging_output = {**logging_output, "sample_size": batch_size, "shortened": extra["truncated_count"]}
        if (candidate_logits := extra.get("candidate_logits")) is None:
            return loss, logging_output
        gold_indices = candidate_logits.new_zeros(batch_size, dtype=torch.long)
        candidate_loss = F.cross_entropy(candidate_logits, gold_indices, reduction="sum")
        logging_output.update(
            choice_loss=candidate_loss / math.log(2),
            hits_at_1=100 * compute_hits_at_1(candidate_logits).sum(),
        )
        return loss + candidate_loss, logging_output

    def build_inference_model(self) -> InferenceGpt:
        """Prepack the weights for decoding."""
        return InferenceGpt(self)

    def forward(
        self,
        src_tokens: Tensor,
        src_lengths: Tensor,
        prev_output_tokens: Tensor,
        distractors: Tensor | None = None,
        features_only: bool = False,
        **prompt_inputs: Tensor,
    ) -> tuple[Tensor, dict]:
        """Run the prompt, the gold response and the distractors in one pass.

        Args:
            src_tokens: [batch, context_length].
            src_lengths: Unused.
            prev_output_tokens: [batch, response_length], EOS followed by the gold response, right-padded.
            distractors: [batch, distractor_count, length], each ending in EOS or consisting of padding.
            features_only: Whether to return the final hidden states instead of the logits.
            **prompt_inputs: `history` and `persona`, as in `PromptEncoder.build_prompt`.

        Returns:
            The logits [batch, response_length, vocab_size], and a dict with the prompts' "truncated_count".
            With `distractors` it also has "candidate_logits" [batch, 1 + distractor_count], with the gold
            response first and -inf for an absent distractor.
        """
        special_ids = self.decoder.special_ids
        pad, eos = special_ids.pad, special_ids.eos
        prompt = self.encoder.build_prompt(src_tokens, **prompt_inputs)
        ranks_candidates = distractors is not None and self.choice_head is not None
        candidates = _stack_candidates(
            prev_output_tokens, distractors if ranks_candidates else None, pad, eos
        )
        tokens, candidate_ids = append_responses(prompt.tokens, candidates, special_ids)
        eos_mask = tokens == eos
        lm_mask = (candidate_ids == _GOLD_CANDIDATE_ID) & (tokens != pad) & ~eos_mask
        output_mask = lm_mask | (eos_mask & ranks_candidates)
        extra: dict[str, Any] = {"attn": None, "truncated_count": prompt.truncated_count}
        with self.make_autocast_context():
            stack = self.decoder.build_packed_transformer().source_stack
            states = compute_candidate_states(stack, tokens, candidate_ids, output_mask, pad)
            states = states.to(get_compute_dtype(states))
            features = states.new_zeros(*prev_output_tokens.shape, states.size(1))
            features[prev_output_tokens != pad] = states[lm_mask[output_mask]]
            if ranks_candidates:
                eos_states = dropout(states[eos_mask[output_mask]], get_dropout_rate(self.decoder.dropout))
                logits = torch.full(candidates.shape[:2], -torch.inf, device=states.device)
                logits[candidates[:, :, 0] != pad] = (eos_states.float() * self.choice_head.weight).sum(1)
                extra["candidate_logits"] = logits
            return features if features_only else self.decoder.output_layer(features), extra


def compute_hits_at_1(candidate_logits: Tensor) -> Tensor:
    """Check whether the gold response has a higher logit than every distractor.

    Args:
        candidate_logits: [batch, candidates], with the gold response first.

    Returns:
        Booleans [batch].
    """
    return (candidate_logits[:, :1] > candidate_logits[:, 1:]).all(1)


def _stack_candidates(prev_output_tokens: Tensor, distractors: Tensor | None, pad: int, eos: int) -> Tensor:
    """Return [batch, candidates, length]: the gold response, shifted back, and then the distractors."""
    gold = F.pad(prev_output_tokens[:, 1:], (0, 1), value=pad)
    gold = gold.scatter_(1, (gold != pad).sum(1, keepdim=True), eos)[:, None]
    if distractors is None:
        return gold
    length = max(gold.size(2), distractors.size(2))
    return torch.cat(
        [F.pad(responses, (0, length - responses.size(2)), value=pad) for responses in (gold, distractors)], 1
    )


def _update_config(config: Namespace | DictConfig, **values: object) -> None:
    """Add `values` to `config` in place. The trainer saves that same object in checkpoints."""
    if isinstance(config, Namespace):
        vars(config).update(values)
    else:
        with open_dict(config):
            config.merge_with(values)


def _validate_args(args: Namespace, task: Any) -> None:
    if not hasattr(task, "manifest") or SELF_SPEAKER_TOKEN not in task.target_dictionary:
        raise InputError(
            "--arch transfertransfo needs --task divgen_dialogue and data from a pretrained tokenizer. "
            "Use divgen prepare personachat, or divgen prepare dialogue with --pretrained."
        )
    check_number("--context-turns", args.context_turns, at_least=1)
    check_number("--distractors", args.distractors)
    check_number("--dropout", args.dropout, below=1)
    check_number("--attention-dropout", args.attention_dropout, below=1)


def _validate_criterion(args: Namespace, config: Namespace | DictConfig) -> None:
    if isinstance(config, DictConfig):  # under Hydra the criterion has a separate section
        criterion = OmegaConf.select(config._get_root(), "criterion._name")
    else:
        criterion = getattr(args, "criterion", None)
    if args.distractors and criterion in ("cross_entropy", "label_smoothed_cross_entropy"):
        raise InputError(
            f"--criterion {criterion} has no next-utterance loss. Use rrm_cross_entropy, "
            "or itf_cross_entropy with --itf-lambda 0 for the baseline."
        )


@register_architecture("transfertransfo", "transfertransfo")
def transfertransfo(args: Namespace) -> None:
    set_defaults(args, **get_config_defaults(TransferTransfoConfig))
