import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from divgen_fairseq.losses import RRMHead
from divgen_fairseq.losses.dense import compute_dense_cross_entropy, compute_dense_rrm_term
from divgen_fairseq.losses.rrm import DISTANCES
from tests.support.equations import (
    PAD,
    assert_same_gradients,
    compute_rrm_term,
    compute_token_losses,
    sample_tokens,
)
from tests.support.losses import SENTENCE_LENGTHS, sample_parameter

VOCAB_SIZE, HIDDEN_SIZE = 11, 6


@settings(max_examples=15)
@given(SENTENCE_LENGTHS, st.sampled_from([0.0, 0.1]), st.booleans())
def test_dense_cross_entropy_matches_reference(lengths, smoothing, left_pad):
    torch.manual_seed(0)
    target, class_weights = sample_tokens(lengths, VOCAB_SIZE, left_pad), torch.rand(VOCAB_SIZE)
    shapes = [(*target.shape, HIDDEN_SIZE), (VOCAB_SIZE, HIDDEN_SIZE), (VOCAB_SIZE,)]
    inputs = [sample_parameter(*shape) for shape in shapes]
    result = compute_dense_cross_entropy(
        *inputs, target, pad=PAD, label_smoothing=smoothing, class_weights=class_weights, count_correct=True
    )
    logits, token_mask = torch.nn.functional.linear(*inputs), target != PAD
    losses, nll = compute_token_losses(logits, target, smoothing)
    assert_same_gradients(result.loss, (class_weights[target] * losses).sum(), inputs)
    torch.testing.assert_close(result.nll, nll.sum())
    torch.testing.assert_close(result.weight, class_weights[target[token_mask]].sum())
    assert result.correct == (logits.argmax(2) == target)[token_mask].sum()


@settings(max_examples=15)
@given(SENTENCE_LENGTHS, st.sampled_from(list(DISTANCES)))
def test_dense_rrm_term_matches_reference(lengths, distance):
    torch.manual_seed(0)
    source, target = sample_tokens(lengths[::-1], VOCAB_SIZE, True), sample_tokens(lengths, VOCAB_SIZE)
    states, table = sample_parameter(*target.shape, HIDDEN_SIZE), sample_parameter(VOCAB_SIZE, 4)
    head, sentence_weights = RRMHead(HIDDEN_SIZE, VOCAB_SIZE), torch.full((len(lengths),), 0.5)
    actual = compute_dense_rrm_term(
        states, head, table, source, target, pad=PAD, distance=distance, sentence_weights=sentence_weights
    )
    expected = 0.5 * compute_rrm_term(head(states), table, source, target, distance)
    assert_same_gradients(actual, expected, [states, table, *head.parameters()])
