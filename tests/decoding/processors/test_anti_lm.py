import math

import torch

from divgen_fairseq.decoding.processors.anti_lm import AntiLanguageModel
from tests.support.bigram_decoder import BigramDecoder


def process_steps(logits, prior_logits, step_count, max_steps):
    processor = AntiLanguageModel(BigramDecoder(torch.tensor([prior_logits])), 0.5, max_steps)
    return [
        processor(torch.zeros(1, length, dtype=torch.long), torch.tensor([logits]))[0].tolist()
        for length in range(1, step_count + 1)
    ]


def test_anti_language_model_stops_after_max_steps():
    steps = process_steps([3.0, 2.0, -math.inf], [4.0, -2.0, -math.inf], step_count=3, max_steps=2)
    assert steps == [[1, 3, -math.inf], [1, 3, -math.inf], [3, 2, -math.inf]]


def test_anti_language_model_applies_to_all_steps_when_max_steps_is_zero():
    assert process_steps([3.0], [4.0], step_count=8, max_steps=0) == [[1]] * 8
