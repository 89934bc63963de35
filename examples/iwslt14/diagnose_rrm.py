"""Measure the training signal of a checkpoint's RRM term on validation batches.

It prints the RRM distance of a target to its source, to a mismatched source and with an inserted repetition,
and the norm of the term's gradient relative to that of cross-entropy.
"""

import argparse
import logging
import sys
from statistics import mean
from typing import Any

import torch
from fairseq import checkpoint_utils
from tabulate import tabulate
from torch import Tensor

from divgen_fairseq.errors import InputError
from divgen_fairseq.losses import cross_entropy, rrm_term

BATCH_COUNT, BATCH_SIZE = 8, 64


def insert_repetition(tokens: Tensor, pad_id: int) -> Tensor:
    """Repeat the second to fourth tokens of each sequence.

    Args:
        tokens: Token ids of shape [batch_size, length].
        pad_id: The padding id.

    Returns:
        Right-padded token ids of shape [batch_size, at most length + 3].
    """
    sequences = [row[row != pad_id] for row in tokens]
    sequences = [torch.cat([sequence[:4], sequence[1:]]) for sequence in sequences]
    return torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=pad_id)


def measure_batch(model: Any, criterion: Any, batch: dict) -> dict[str, float]:
    """Return the mean distances per sentence and the gradient norm ratio, by column name.

    Args:
        model: A model with an RRM head.
        criterion: The checkpoint's `RRMCriterion`.
        batch: A collated batch with targets.
    """
    net_input, target, pad_id = batch["net_input"], batch["target"], criterion.padding_idx
    src_tokens, prev_output_tokens = net_input["src_tokens"], net_input["prev_output_tokens"]
    batch_size = len(src_tokens)

    def compute_features(decoder_input: Tensor) -> Tensor:
        return model(src_tokens, net_input["src_lengths"], decoder_input, features_only=True)[0]

    def compute_distance(features: Tensor, source: Tensor, target: Tensor) -> Tensor:
        embedding_weight = criterion.get_source_embedding_weight(model)
        return rrm_term(
            features,
            model.rrm_head,
            embedding_weight,
            source,
            target,
            pad=pad_id,
            distance=criterion.distance,
        )

    def compute_gradient_norm(loss: Tensor) -> Tensor:
        parameters = [weight for name, weight in model.named_parameters() if not name.startswith("rrm_head")]
        gradients = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in gradients]).norm()

    features, projection = compute_features(prev_output_tokens), model.decoder.output_projection
    cross_entropy_loss = cross_entropy(
        features, projection.weight, projection.bias, target, pad=pad_id, label_smoothing=criterion.eps
    ).loss
    distance = compute_distance(features, src_tokens, target)
    norm_ratio = compute_gradient_norm(criterion.alpha * distance) / compute_gradient_norm(cross_entropy_loss)
    with torch.no_grad():
        mismatched_distance = compute_distance(features, src_tokens.roll(1, 0), target)
        repeated_tokens = insert_repetition(prev_output_tokens, pad_id)
        repetition_distance = compute_distance(compute_features(repeated_tokens), src_tokens, repeated_tokens)
    return {
        "distance to its source": distance.item() / batch_size,
        "to another source": mismatched_distance.item() / batch_size,
        "with a loop": repetition_distance.item() / batch_size,
        "gradient, % of cross-entropy's": 100 * norm_ratio.item(),
    }


def diagnose_checkpoint(data_directory: str, checkpoint_path: str) -> dict[str, Any]:
    """Return one table row, averaged over random validation batches.

    Args:
        data_directory: Binarized data with a valid split.
        checkpoint_path: A checkpoint trained with `rrm_cross_entropy`.
    """
    (model,), cfg, task = checkpoint_utils.load_model_ensemble_and_task(
        [checkpoint_path], {"data": data_directory}
    )
    if getattr(model, "rrm_head", None) is None:
        raise InputError(f"{checkpoint_path} has no RRM head. Use one trained with rrm_cross_entropy.")
    criterion = task.build_criterion(cfg.criterion)
    task.load_dataset("valid")
    dataset = task.dataset("valid")
    torch.manual_seed(1)
    index_batches = torch.randperm(len(dataset))[: BATCH_COUNT * BATCH_SIZE].split(BATCH_SIZE)
    batches = (dataset.collater([dataset[index] for index in indices.tolist()]) for indices in index_batches)
    measurements = [measure_batch(model.eval(), criterion, batch) for batch in batches]
    means = {name: mean(measurement[name] for measurement in measurements) for name in measurements[0]}
    return {"checkpoint": checkpoint_path, "alpha": criterion.alpha, **means}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("checkpoints", metavar="CHECKPOINT", nargs="+")
    args = parser.parse_args()
    logging.disable(logging.INFO)
    try:
        rows = [diagnose_checkpoint(args.data, path) for path in args.checkpoints]
        print(tabulate(rows, "keys", floatfmt=".3f"))
    except (InputError, OSError) as error:
        sys.exit(f"diagnose_rrm.py: error: {error}")
