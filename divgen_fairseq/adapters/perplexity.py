"""Perplexity and Hits@1 of a TransferTransfo model on reference responses, for `divgen perplexity`."""

import logging
from argparse import Namespace
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

import torch
from fairseq import checkpoint_utils, utils
from fairseq.data.data_utils import collate_tokens
from torch import Tensor

from divgen_fairseq.adapters.models.transfertransfo import TransferTransfoModel, compute_hits_at_1
from divgen_fairseq.adapters.options import make_autocast_context
from divgen_fairseq.adapters.tasks.dialogue import DivgenDialogueConfig, DivgenDialogueTask
from divgen_fairseq.datasets.dialogue.storage import TextEncoder
from divgen_fairseq.datasets.layout import DialogueLayout
from divgen_fairseq.decoding.incremental.prepacked_linear import PrepackedLinear
from divgen_fairseq.errors import InputError
from divgen_fairseq.kernels.allocator import keep_freed_memory
from divgen_fairseq.kernels.linear import get_compute_dtype
from divgen_fairseq.metrics import Score
from divgen_fairseq.metrics.registry import VERSION
from divgen_fairseq.metrics.word_perplexity import WordDictionary, split_words
from divgen_fairseq.progress import track_progress

_MAX_BATCH_SIZE = 16
_MAX_BATCH_TOKENS = 2500


def evaluate_checkpoint(args: Namespace) -> dict[str, Score]:
    """Evaluate a TransferTransfo checkpoint on one split.

    Args:
        args: The parsed arguments of `divgen perplexity`.

    Returns:
        chain-perplexity and, if the data and the model allow them, word-perplexity and hits@1.
    """
    layout = DialogueLayout(args.data)
    manifest = layout.read_manifest()
    logging.getLogger("fairseq").setLevel(logging.WARNING)
    logging.getLogger("divgen_fairseq").setLevel(logging.WARNING)
    model, task = _load_model_and_task(args)
    task.load_dataset(args.split, task_cfg=task.cfg)
    dataset, responses = task.dataset(args.split), layout.read_text(args.split, "response")
    ranks_candidates = model.choice_head is not None and manifest["candidates"][args.split] != "none"
    device = torch.device("cuda" if torch.cuda.is_available() and not args.cpu else "cpu")
    model.to(device).eval()
    keep_freed_memory()

    with torch.no_grad(), make_autocast_context(args.compute_dtype, model.source_embedding_weight):
        evaluator = _BatchEvaluator(model, layout, TextEncoder(task.subwords, task.target_dictionary.symbols))
        batches = dataset.batch_by_size(
            dataset.ordered_indices(), max_tokens=_MAX_BATCH_TOKENS, max_sentences=_MAX_BATCH_SIZE
        )
        for batch in track_progress(batches, "batches"):
            sample = utils.move_to_cuda(dataset.collater(batch), device)
            if not ranks_candidates:
                sample["net_input"].pop("distractors", None)
            evaluator.add_batch(sample, [split_words(responses[index]) for index in sample["id"].tolist()])
        dtype_name = str(get_compute_dtype(model.source_embedding_weight)).removeprefix("torch.")

    totals = evaluator.totals
    history_turns = min(
        model.dialogue_needs.history, 2**31 if args.history_turns is None else args.history_turns
    )
    scores = {}

    def add_score(name: str, value: float, settings: str, **details: int) -> None:
        signature = f"{name}|{settings}|history:{history_turns}|dtype:{dtype_name}|{VERSION}"
        scores[name] = Score(value, signature, {**details, "shortened_contexts": totals.truncated_count})

    add_score(
        "chain-perplexity",
        _compute_perplexity(totals.token_nll, totals.token_count),
        f"subwords:{len(task.target_dictionary)}|end:scored",
        tokens=totals.token_count,
    )
    if totals.word_count:
        dictionary_size = len(evaluator.dictionary.conditional_log_probs)
        add_score(
            "word-perplexity",
            _compute_perplexity(totals.word_nll, totals.word_count),
            f"dictionary:{dictionary_size}|from:{'+'.join(evaluator.dictionary_splits)}",
            words=totals.word_count,
            unscored_words=totals.unscored_word_count,
        )
    if ranks_candidates:
        mean_candidate_count = totals.candidate_count / totals.turn_count
        add_score(
            "hits@1",
            100 * totals.hit_count / totals.turn_count,
            f"candidates:{mean_candidate_count:.4g}|source:{manifest['candidates'][args.split]}",
            hits=int(totals.hit_count),
            turns=totals.turn_count,
        )
    return scores


def _load_model_and_task(args: Namespace) -> tuple[Any, Any]:
    task = DivgenDialogueTask(DivgenDialogueConfig(data=str(args.data), history_turns=args.history_turns))
    (model,), _ = checkpoint_utils.load_model_ensemble([args.path], task=task)
    if not isinstance(model, TransferTransfoModel):
        raise InputError(
            f"--path {args.path} is not a transfertransfo model. For its perplexity, use fairseq-validate."
        )
    model.compute_dtype = "fp32"  # This command's --compute-dtype overrides the checkpoint's.
    return model, task


def _compute_perplexity(nll: float, count: int) -> float:
    # torch returns inf on overflow, where math.exp raises an error.
    return (torch.tensor(nll, dtype=torch.float64) / count).exp().item()


@dataclass
class _Totals:
    """Sums over batches. The negative log-likelihoods (NLL) are in nats."""

    token_nll: float = 0.0
    token_count: int = 0
    word_nll: float = 0.0
    word_count: int = 0
    unscored_word_count: int = 0
    turn_count: int = 0
    truncated_count: int = 0
    hit_count: float = 0.0
    candidate_count: int = 0


class _BatchEvaluator:
    """Accumulates the statistics of both perplexities and Hits@1 in `totals`."""

    def __init__(self, model: Any, layout: DialogueLayout, text_encoder: TextEncoder) -> None:
        def encode_words(words: list[str]) -> list[list[int]]:
            return [ids[:-1] for ids in text_encoder(words)]  # Remove EOS.

        embedding_weight = model.source_embedding_weight
        self._model = model
        self._encode_word = cache(lambda word: encode_words([word])[0])
        self._output_projection = PrepackedLinear(
            model.decoder.compute_centered_weight(), None, get_compute_dtype(embedding_weight)
        )
        self.dictionary_splits = [
            split for split in ("train", "valid") if layout.get_text_path(split, "response").exists()
        ]
        texts = (
            layout.read_text(split, side) for split in self.dictionary_splits for side in layout.languages
        )
        self.dictionary = WordDictionary(chain(*texts), encode_words)
        self._first_subword_ids = embedding_weight.new_tensor(
            self.dictionary.first_subword_ids, dtype=torch.long
        )
        self.totals = _Totals()

    def add_batch(self, sample: dict, responses: list[list[str]]) -> None:
        """Run the model on one batch, and add to `totals`.

        Args:
            sample: A collated batch, whose `target` has shape [batch_size, target_length].
            responses: The words of each reference response.
        """
        net_input, target, totals = sample["net_input"], sample["target"], self.totals
        special_ids = self._model.decoder.special_ids
        token_mask = target != special_ids.pad
        features, extra = self._model(**net_input, features_only=True)
        log_probs = self._compute_log_probs(features[token_mask])
        totals.token_nll -= log_probs.gather(1, target[token_mask, None]).sum().item()
        totals.token_count += len(log_probs)
        totals.turn_count += len(target)
        totals.truncated_count += int(extra["truncated_count"])
        if "candidate_logits" in extra:
            totals.hit_count += compute_hits_at_1(extra["candidate_logits"]).sum().item()
            totals.candidate_count += (extra["candidate_logits"] > -torch.inf).sum().item()

        # Word perplexity encodes each word separately, which can give other subwords: "end." becomes "end .".
        sequences = [
            target.new_tensor([special_ids.eos, *chain(*map(self._encode_word, words))])
            for words in responses
        ]
        prev_output_tokens = collate_tokens(sequences, special_ids.pad)
        if not torch.equal(prev_output_tokens, net_input["prev_output_tokens"]):
            word_input = {**net_input, "prev_output_tokens": prev_output_tokens, "distractors": None}
            features, _ = self._model(**word_input, features_only=True)
            log_probs = self._compute_log_probs(features[prev_output_tokens != special_ids.pad])
        self._add_word_statistics(log_probs, responses)

    def _add_word_statistics(self, log_probs: Tensor, responses: list[list[str]]) -> None:
        """Score the known words of `responses`, given `log_probs` of shape [token_count, vocab_size]."""
        totals, conditional_log_probs = self.totals, self.dictionary.conditional_log_probs
        positions, first_ids, position = [], [], 0
        for words in responses:
            for word in words:
                subword_ids = self._encode_word(word)
                if word in conditional_log_probs:
                    positions.append(position)
                    first_ids.append(subword_ids[0])
                    totals.word_nll -= conditional_log_probs[word]
                position += len(subword_ids)
            position += 1  # EOS
        log_normalizers = log_probs[positions].index_select(1, self._first_subword_ids).logsumexp(1)
        totals.word_nll += (log_normalizers - log_probs[positions, first_ids]).sum().item()
        totals.word_count += len(positions)
        totals.unscored_word_count += sum(map(len, responses)) - len(positions)

    def _compute_log_probs(self, features: Tensor) -> Tensor:
        return self._output_projection(features).float().log_softmax(1)
