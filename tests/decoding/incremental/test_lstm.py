from argparse import Namespace

import pytest
import torch
from fairseq.sequence_generator import SequenceGenerator

from divgen_fairseq.adapters.generation.inference_model import build_inference_model
from divgen_fairseq.adapters.models.residual_lstm import InferenceLSTM
from tests.support.building import build_training_setup
from tests.support.models import ITF, TINY_LSTM


@pytest.fixture(scope="module", params=["residual_lstm", "residual_lstm_attention", "memn2n_lstm"])
def trained_setup(request, recall_data):
    """A model that is trained just enough to end its hypotheses at different lengths."""
    setup = build_training_setup(recall_data, "--task divgen_dialogue --arch", request.param, TINY_LSTM, ITF)
    optimizer = torch.optim.Adam(setup.model.parameters(), 0.03)
    for _ in range(20):
        optimizer.zero_grad()
        setup.criterion(setup.model, setup.sample)[0].backward()
        optimizer.step()
    setup.model.eval()
    return setup


@pytest.mark.parametrize("beam_size", [1, 4])
def test_incremental_lstm_decoder_matches_fairseq_search_on_modules(trained_setup, beam_size):
    task, models, sample = trained_setup.task, [trained_setup.model], trained_setup.sample
    assert isinstance(build_inference_model(trained_setup.model), InferenceLSTM)
    actual_batch = task.build_generator(models, Namespace(beam=beam_size, max_len_b=12)).generate(
        models, sample
    )
    expected_batch = SequenceGenerator(models, task.target_dictionary, beam_size, max_len_b=12).generate(
        models, sample
    )
    assert (
        len({len(hypotheses[0]["tokens"]) for hypotheses in expected_batch}) > 1
    )  # sentences finish at different steps
    for actual, expected in zip(actual_batch, expected_batch, strict=True):
        assert [hypothesis["tokens"].tolist() for hypothesis in actual] == [
            hypothesis["tokens"].tolist() for hypothesis in expected
        ]
        assert [float(hypothesis["score"]) for hypothesis in actual] == pytest.approx(
            [float(hypothesis["score"]) for hypothesis in expected], abs=1e-4
        )


def test_lstm_decoding_applies_decoder_dropout_when_it_is_retained(trained_setup, monkeypatch):
    task, models, sample = trained_setup.task, [trained_setup.model], trained_setup.sample
    monkeypatch.setattr(models[0].decoder.dropout, "p", 0.5)
    monkeypatch.setattr(models[0].decoder.dropout, "apply_during_inference", True)

    def generate_scores(seed):
        torch.manual_seed(seed)
        batch = task.build_generator(models, Namespace(beam=2, max_len_b=4)).generate(models, sample)
        return [float(hypotheses[0]["score"]) for hypotheses in batch]

    assert generate_scores(0) == generate_scores(0) != generate_scores(1)
