"""Replaces fairseq's `SequenceGenerator` in the plugin's tasks or under a decoding flag."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from fairseq.search import BeamSearch, Sampling
from fairseq.sequence_generator import SequenceGenerator
from fairseq.sequence_scorer import SequenceScorer
from torch import Tensor

from divgen_fairseq.adapters.data.dialogue_needs import DialogueNeeds
from divgen_fairseq.adapters.generation.config import (
    PLUGIN_SEARCH_OPTIONS,
    get_option_values,
    list_enabled_rules,
    validate_search_options,
)
from divgen_fairseq.adapters.generation.ensemble import InferenceEnsemble, NetInput
from divgen_fairseq.adapters.generation.fairseq_search import BATCH_INDICES_KEY, FairseqSearchAdapter
from divgen_fairseq.adapters.generation.inference_model import build_inference_model
from divgen_fairseq.adapters.generation.rrm_rescoring import compute_rrm_penalties
from divgen_fairseq.adapters.generation.task_format import InputType, TaskFormat
from divgen_fairseq.adapters.models.output_projection import outputs_logits
from divgen_fairseq.adapters.options import format_flag, make_autocast_context
from divgen_fairseq.decoding.candidates import Sampler
from divgen_fairseq.decoding.processors.anti_lm import AntiLanguageModel
from divgen_fairseq.decoding.processors.context import Responses
from divgen_fairseq.decoding.processors.registry import list_enabled_classes
from divgen_fairseq.decoding.search import SearchConfig, compute_length_divisor, run_search
from divgen_fairseq.errors import InputError
from divgen_fairseq.kernels.allocator import keep_freed_memory

logger = logging.getLogger(__name__)

# For each sentence, its hypotheses in fairseq's format, best first.
BatchResults = list[list[dict[str, Any]]]


class DivgenGenerator:
    """Decodes with the plugin's search, or with fairseq's if an option requires it.

    Args:
        fairseq_generator: fairseq's generator for the same flags. It provides the models and search options.
        cfg: A config with the fields of `DecodingConfig`.
        task_format: The format of the models' sequences.

    Raises:
        InputError: An option is incompatible with another one, or with a model.
    """

    def __init__(self, fairseq_generator: SequenceGenerator, cfg: Any, task_format: TaskFormat) -> None:
        self._fairseq_generator, self._cfg, self._task_format = fairseq_generator, cfg, task_format
        self._models = list(fairseq_generator.model.models)
        self.eos, self.beam_size = fairseq_generator.eos, fairseq_generator.beam_size
        self.symbols_to_strip_from_output = fairseq_generator.symbols_to_strip_from_output
        self._option_values = get_option_values(cfg)
        self._search_config = _build_search_config(fairseq_generator, cfg)
        self._cached_ensemble: InferenceEnsemble | None = None
        self._validate_models()
        self._validate_search()
        if self._search_config is None:
            logger.info("these options require fairseq's search, which is slower; decoding rules still apply")
        keep_freed_memory()

    def cuda(self) -> Self:
        """Move the models to the GPU."""
        self._fairseq_generator.cuda()
        return self

    @torch.no_grad()
    def generate(self, models: Any, sample: dict, **kwargs: Any) -> BatchResults:
        """Decode `sample` as `SequenceGenerator.generate` does, which also ignores `models`."""
        net_input, start_token = sample["net_input"], kwargs.get("bos_token")
        start_token = self.eos if start_token is None else start_token
        source = net_input["src_tokens"]
        if self._task_format.input_type is InputType.AUDIO:
            source_lengths = [source.size(1)] * len(source)  # with padding, as in fairseq
        else:
            source_lengths = source.ne(self._fairseq_generator.pad).sum(1).tolist()
        max_lengths = compute_max_lengths(self._fairseq_generator, source_lengths)
        with make_autocast_context(self._cfg.compute_dtype, next(self._models[0].parameters())):
            ensemble = self._get_ensemble()
            if self._search_config is None or kwargs.get("constraints") is not None:
                results = self._run_fairseq_search(ensemble, sample, start_token, kwargs)
            else:
                results = self._run_plugin_search(
                    ensemble,
                    sample,
                    self._search_config,
                    start_token,
                    max_lengths,
                    kwargs.get("prefix_tokens"),
                )
            if not all(results):
                raise InputError(
                    "a sentence has no hypothesis with a finite score. If training diverged, use an earlier "
                    "checkpoint. If --fp16 is set, remove it."
                )
            if self._cfg.rrm_rescore:
                self._rescore_hypotheses(ensemble, net_input, start_token, results)
        return results

    def _validate_models(self) -> None:
        if not all(hasattr(model, "decoder") for model in self._models):
            raise InputError(
                "the decoding flags require a model with an autoregressive decoder. Remove them."
            )
        input_type = self._task_format.input_type
        if AntiLanguageModel.is_enabled(self._option_values) and input_type is not InputType.TEXT:
            raise InputError(
                f"--mmi-lambda subtracts the logits for an empty source text, but this model reads "
                f"{input_type.value}. Use --repeat-control instead."
            )
        for processor_class in list_enabled_classes(self._option_values):
            if processor_class.requires_raw_logits and not all(map(outputs_logits, self._models)):
                raise InputError(
                    f"{format_flag(processor_class.options[0].name)} requires raw logits, which a model with "
                    "an adaptive or mixed softmax does not output. Use --repeat-control instead."
                )
        has_rrm_heads = all(getattr(model, "rrm_head_is_trained", False) for model in self._models)
        if self._cfg.rrm_rescore and not has_rrm_heads:
            raise InputError(
                "--rrm-rescore requires a trained RRM head in every checkpoint. Remove the flag, or use "
                "models trained with --criterion rrm_cross_entropy and an --rrm-alpha above 0."
            )

    def _validate_search(self) -> None:
        for name in ("beam_sample_topk", "rrm_search_topk"):
            if (value := getattr(self._cfg, name)) and isinstance(self._fairseq_generator.search, Sampling):
                raise InputError(
                    f"{format_flag(name)}={value} requires beam search and cannot be combined with "
                    "--sampling. Remove one of the two flags."
                )
        for name in PLUGIN_SEARCH_OPTIONS:
            if (value := getattr(self._cfg, name)) and self._search_config is None:
                raise InputError(
                    f"{format_flag(name)}={value} works only in plain beam search and sampling. "
                    "Remove the flag."
                )

    def _get_ensemble(self) -> InferenceEnsemble:
        if self._cached_ensemble is not None:
            return self._cached_ensemble
        inference_models = [
            build_inference_model(model, use_fairseq_modules=self._search_config is None)
            for model in self._models
        ]
        ensemble = InferenceEnsemble(inference_models, self._task_format)
        # If a model can still be trained, the prepacked weights and the lexicon would become stale.
        if all(model._is_generation_fast for model in self._models):
            self._cached_ensemble = ensemble
        return ensemble

    def _run_plugin_search(
        self,
        ensemble: InferenceEnsemble,
        sample: dict,
        config: SearchConfig,
        start_token: int,
        max_lengths: list[int],
        prefix_tokens: Tensor | None,
    ) -> BatchResults:
        net_input, values = sample["net_input"], dict(self._option_values)
        if blocker := self._fairseq_generator.repeat_ngram_blocker:
            values["no_repeat_ngram_size"] = blocker.no_repeat_ngram_size
        source = net_input["src_tokens"]
        decoders, processors = ensemble.build_rules(
            ensemble.start_decoders(net_input, config.beam_size),
            values,
            self._task_format.split_batch(source, start_token, prefix_tokens),
            _get_earlier_responses(sample),
            config.beam_size,
        )
        start_tokens = torch.full((len(source),), start_token, device=source.device)
        results = run_search(decoders, start_tokens, max_lengths, config, processors, prefix_tokens)
        empty_tensor = torch.empty(0)
        return [
            [
                {
                    "tokens": tokens,
                    "score": score,
                    "attention": empty_tensor,
                    "alignment": empty_tensor,
                    "positional_scores": token_scores,
                }
                for tokens, token_scores, score in hypotheses
            ]
            for hypotheses in results
        ]

    def _run_fairseq_search(
        self, ensemble: InferenceEnsemble, sample: dict, start_token: int, kwargs: dict[str, Any]
    ) -> BatchResults:
        """Decode with fairseq's search, which blocks n-grams itself and so needs no `NGramBlocking`."""
        generator = self._fairseq_generator
        # fairseq would pass every model the dialogue context that any of them reads.
        has_mixed_inputs = len(set(map(DialogueNeeds.from_model, self._models))) > 1
        if list_enabled_classes(self._option_values) or has_mixed_inputs:
            generator.model = FairseqSearchAdapter(
                ensemble,
                self._option_values,
                self.beam_size,
                _get_earlier_responses(sample),
                start_token,
                kwargs.get("prefix_tokens"),
            )
            batch_indices = torch.arange(len(sample["net_input"]["src_tokens"]))
            sample = {**sample, "net_input": {**sample["net_input"], BATCH_INDICES_KEY: batch_indices}}
        if generator.search.supports_constraints and kwargs.get("constraints") is None:
            raise InputError(
                "--constraints is set, but the input has no constraints. Use fairseq-interactive, with the "
                "constraints after a tab on each line."
            )
        return generator.generate(self._models, sample, **kwargs)

    def _rescore_hypotheses(
        self, ensemble: InferenceEnsemble, net_input: NetInput, start_token: int, results: BatchResults
    ) -> None:
        """Subtract the RRM penalties and sort again, in place.

        The penalty is assigned to EOS, so that a hypothesis's score still follows from its token scores.
        """
        tokens = [[hypothesis["tokens"] for hypothesis in hypotheses] for hypotheses in results]
        penalties = iter(
            compute_rrm_penalties(ensemble, net_input, start_token, tokens, self._cfg.rrm_rescore)
        )
        length_penalty = _get_length_penalty(self._fairseq_generator)
        for hypotheses in results:
            for hypothesis, penalty in zip(hypotheses, penalties, strict=False):
                hypothesis["positional_scores"][-1] -= penalty
                hypothesis["score"] -= penalty / compute_length_divisor(
                    len(hypothesis["tokens"]), length_penalty, self._cfg.lenpen_offset
                )
            hypotheses.sort(key=lambda hypothesis: -hypothesis["score"])


def build_generator(
    build_fairseq_generator: Callable[[], Any], args: Any, cfg: Any, task_format: TaskFormat
) -> Any:
    """Build a `DivgenGenerator`, or fairseq's scorer under `--score-reference`.

    Args:
        build_fairseq_generator: Calls the task's stock `build_generator`.
        args: The search options of that call.
        cfg: A config with the fields of `DecodingConfig`.
        task_format: The format of the task's sequences.

    Raises:
        InputError: An option is invalid, or incompatible with another one or with a model.
    """
    validate_search_options(args)
    try:
        generator = build_fairseq_generator()
    except InputError:
        raise
    except (AssertionError, ValueError) as error:
        raise InputError(f"fairseq rejects this combination of search flags: {error}") from error
    if isinstance(generator, SequenceGenerator):
        return DivgenGenerator(generator, cfg, task_format)
    if not isinstance(generator, SequenceScorer):
        raise InputError(
            f"the decoding flags cannot apply to the search of {type(generator).__name__}. Remove them."
        )
    if rules := list_enabled_rules(cfg):
        raise InputError(
            f"{format_flag(rules[0])} requires a search and cannot be combined with --score-reference. "
            "Remove one of the two flags."
        )
    generator.generate = partial(_score_with_autocast, generator.generate, cfg.compute_dtype)
    return generator


def _score_with_autocast(score: Any, compute_dtype: Any, models: list, sample: dict, **kwargs: Any) -> Any:
    with make_autocast_context(compute_dtype, next(models[0].parameters())):
        return score(models, sample, **kwargs)


def compute_max_lengths(generator: SequenceGenerator, source_lengths: Sequence[int]) -> list[int]:
    """Compute the length limit that fairseq gives each sentence at batch size 1, not counting EOS.

    Args:
        generator: Provides the length options.
        source_lengths: Each source's token count, with EOS and without padding.

    Raises:
        InputError: A limit is below `--min-len`.
    """
    if generator.match_source_len:
        return list(source_lengths)
    max_lengths = [
        min(int(generator.max_len_a * length + generator.max_len_b), generator.max_len - 1)
        for length in source_lengths
    ]
    if generator.min_len > min(max_lengths):
        raise InputError(
            f"--min-len is {generator.min_len}, but --max-len-a and --max-len-b allow only "
            f"{min(max_lengths)} tokens for a source of {min(source_lengths)}. Increase --max-len-b."
        )
    return max_lengths


def _get_earlier_responses(sample: dict) -> Sequence[Responses]:
    return sample.get("earlier_responses") or [()] * len(sample["net_input"]["src_tokens"])


def _get_length_penalty(generator: SequenceGenerator) -> float:
    return generator.len_penalty if generator.normalize_scores else 0.0


def _build_search_config(generator: SequenceGenerator, cfg: Any) -> SearchConfig | None:
    """Return the config under which the plugin's search matches `generator`, or None if there is none."""
    strategy = generator.search
    if (
        type(generator) is not SequenceGenerator
        or type(strategy) not in (BeamSearch, Sampling)
        or generator.lm_model is not None
        or generator.match_source_len
        or getattr(generator, "token_indices_to_suppress", None) is not None
        or (generator.temperature != 1 and not all(map(outputs_logits, generator.model.models)))
    ):
        return None
    sampler = None
    if isinstance(strategy, Sampling):
        sampler = Sampler(max(strategy.sampling_topk, 0), max(strategy.sampling_topp, 0))
    return SearchConfig(
        pad=generator.pad,
        eos=generator.eos,
        unk=generator.unk,
        beam_size=generator.beam_size,
        min_length=generator.min_len,
        length_penalty=_get_length_penalty(generator),
        unk_penalty=generator.unk_penalty,
        temperature=generator.temperature,
        sampler=sampler,
        length_offset=cfg.lenpen_offset,
        beam_sample_top_k=cfg.beam_sample_topk,
        rrm_search_top_k=cfg.rrm_search_topk,
    )
