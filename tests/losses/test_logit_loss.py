import torch

from divgen_fairseq.losses.cross_entropy import compute_cross_entropy
from divgen_fairseq.losses.logit_loss import ChunkLoss, apply_logit_losses
from tests.support.equations import PAD, assert_same_gradients, compute_token_losses, sample_tokens
from tests.support.losses import patch_chunk_size, sample_parameter


def compute_log_normalizer(chunk):
    """A loss whose gradient and metric share memory with the chunk."""
    return ChunkLoss(chunk.logits.logsumexp(1), chunk.probs, {"first_logit": chunk.logits[:, 0]})


def test_apply_logit_losses_sums_losses_when_results_share_memory_with_chunk():
    torch.manual_seed(0)
    target, logits = sample_tokens([9, 4, 7], 11), sample_parameter(3, 9, 11)
    losses = [compute_log_normalizer, compute_cross_entropy]
    with patch_chunk_size(8, 11):
        actual = apply_logit_losses(losses, logits, None, None, target, pad=PAD)
    token_logits = logits[target != PAD]
    expected = token_logits.logsumexp(1).sum() + compute_token_losses(logits, target, 0)[0].sum()
    assert_same_gradients(actual.loss, expected, [logits])
    torch.testing.assert_close(actual.metrics["first_logit"], token_logits[:, 0].sum())


def test_apply_logit_losses_reports_every_metric_when_batch_is_all_padding():
    losses, target = [compute_log_normalizer, compute_cross_entropy], torch.full((2, 3), PAD)
    actual = apply_logit_losses(losses, sample_parameter(2, 3, 5), None, None, target, pad=PAD)
    assert actual.metrics == {"first_logit": 0, "nll_loss": 0}
