import pytest
import torch

from divgen_fairseq.decoding.processors.repetition_suppressor import RepetitionSuppressor


def test_repetition_suppressor_divides_only_positive_logits_by_one_plus_count():
    tokens = torch.tensor([[0, 1, 2, 2, 3]])  # the start token, 0, was not generated
    logits = torch.tensor([[6.0, 6.0, 6.0, -6.0, 6.0]])
    assert RepetitionSuppressor(1)(tokens, logits.clone())[0].tolist() == [6, 3, 2, -6, 6]
    assert RepetitionSuppressor(2)(tokens, logits)[0].tolist() == pytest.approx([6, 1.5, 6 / 9, -6, 6])
