"""`--rrm-rescore`: the RRM paper's equation 2, p(Y, x~ | X), as the score of a finished hypothesis."""

from itertools import chain

import torch
from fairseq.data.data_utils import collate_tokens
from torch import Tensor

from divgen_fairseq.adapters.generation.ensemble import InferenceEnsemble, NetInput
from divgen_fairseq.losses import rrm_term

_MAX_BATCH_TOKENS = 4096


def compute_rrm_penalties(
    ensemble: InferenceEnsemble,
    net_input: NetInput,
    start_token: int,
    hypotheses: list[list[Tensor]],
    weight: float,
) -> list[float]:
    """Compute `weight` times the uncentered distance 1 - cos(x~, q~), averaged over the models.

    Args:
        ensemble: Models with trained RRM heads.
        net_input: The batch.
        start_token: The first decoder input.
        hypotheses: For each sentence, the [length] tokens of its hypotheses.
        weight: The value of `--rrm-rescore`.

    Returns:
        One penalty per hypothesis, in the flattened order of `hypotheses`.
    """
    pad, penalties = ensemble.vocabulary.pad, []
    max_sentence_tokens = max(sum(map(len, nbest)) for nbest in hypotheses)
    chunk_size = max(_MAX_BATCH_TOKENS // max_sentence_tokens, 1)
    for start in range(0, len(hypotheses), chunk_size):
        chunk = slice(start, start + chunk_size)
        chunk_input = {name: value[chunk] for name, value in net_input.items()}
        hypothesis_counts = chunk_input["src_tokens"].new_tensor(list(map(len, hypotheses[chunk])))
        batch_indices = torch.repeat_interleave(hypothesis_counts)
        target = collate_tokens(list(chain.from_iterable(hypotheses[chunk])), pad)
        prev_output_tokens = target.roll(1, 1)
        prev_output_tokens[:, 0] = start_token
        prev_output_tokens.masked_fill_(target == pad, pad)
        distances = torch.zeros(len(target), device=target.device)
        for inference_model in ensemble.models:
            model, model_input = inference_model.model, ensemble.select_inputs(inference_model, chunk_input)
            features = inference_model.compute_features(model_input, batch_indices, prev_output_tokens)
            for head, source, sentence_weights in model.get_rrm_inputs(model_input):
                distances += rrm_term(
                    features,
                    head,
                    model.source_embedding_weight,
                    source[batch_indices],
                    target,
                    pad=pad,
                    sentence_weights=None if sentence_weights is None else sentence_weights[batch_indices],
                    reduction="none",
                )
        penalties += (weight * distances / len(ensemble.models)).tolist()
    return penalties
