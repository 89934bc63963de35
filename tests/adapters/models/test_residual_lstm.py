import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from divgen_fairseq.adapters.criterions.model_output import run_model
from divgen_fairseq.errors import InputError
from divgen_fairseq.layers import packing
from tests.support.building import build_training_setup
from tests.support.equations import PAD, assert_same_gradients, sample_tokens
from tests.support.lstm_equations import compute_response_logits
from tests.support.models import RRM, TINY_LSTM

HOP_COUNT, MEMORY_TURNS = 2, 3
ARCHITECTURES = {
    "residual_lstm": "",
    "residual_lstm_attention": "",
    "memn2n_lstm": f"--memory-hops {HOP_COUNT} --memory-turns {MEMORY_TURNS}",
}
LENGTHS = st.integers(1, 8)
# The source length, target length and history turn lengths of each example in a batch.
BATCH_LENGTHS = st.lists(
    st.tuples(LENGTHS, LENGTHS, st.lists(LENGTHS, max_size=MEMORY_TURNS + 1)), min_size=1, max_size=6
)


@pytest.fixture(scope="module", params=ARCHITECTURES)
def training_setup(request, recall_data):
    flags = ("--task divgen_dialogue --arch", request.param, TINY_LSTM, ARCHITECTURES[request.param])
    return build_training_setup(recall_data, *flags, RRM)


def sample_batch(lengths, left_pad):
    torch.manual_seed(len(lengths))
    sources, targets, histories = zip(*lengths, strict=True)
    turn_count = max(*map(len, histories), 1)
    turn_lengths = [length for history in histories for length in [0] * (turn_count - len(history)) + history]
    history = sample_tokens(turn_lengths, 20).unflatten(0, (len(lengths), turn_count))
    return sample_tokens(sources, 20, left_pad), sample_tokens(targets, 20), history


@settings(max_examples=8)
@given(BATCH_LENGTHS, st.booleans(), st.sampled_from([1, 1000]))
def test_lstm_model_matches_reference_on_padded_batch(training_setup, lengths, left_pad, min_saved_rows):
    model, (source, target, history) = training_setup.model, sample_batch(lengths, left_pad)
    state_dict, hops = model.state_dict(keep_vars=True), HOP_COUNT if model.dialogue_needs.history else 0
    expected = [
        compute_response_logits(
            state_dict,
            source_row[source_row != PAD],
            target_row[target_row != PAD],
            [turn[turn != PAD] for turn in turns if turn[0] != PAD],
            hops,
        )
        for source_row, target_row, turns in zip(source, target, history, strict=True)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "_MIN_ROWS_SAVED_PER_SPLIT", min_saved_rows)
        patch.setattr(packing, "_BATCH_SIZE_MULTIPLE", 2)
        actual = model(source, None, target, history)[0][target != PAD]
    parameters = [parameter for name, parameter in model.named_parameters() if "rrm_head" not in name]
    expected = torch.cat(expected).sin().sum() + sum(0 * parameter.sum() for parameter in parameters)
    assert_same_gradients(actual.sin().sum(), expected, parameters, tolerance=1e-4)


@settings(max_examples=4)
@given(BATCH_LENGTHS)
def test_lstm_incremental_decoding_matches_full_pass_when_beams_are_reordered(training_setup, lengths):
    model = training_setup.model
    source, target, history = sample_batch([(length, 5, turns) for length, _, turns in lengths], False)
    full_logits = model(source, None, target, history)[0]
    encoder_out, state = model.encoder(source, history=history), {}
    for position in range(5):
        logits = model.decoder(target[:, : position + 1], encoder_out, incremental_state=state)[0]
        torch.testing.assert_close(logits[:, 0], full_logits[:, position], rtol=0, atol=1e-5)
        new_order = torch.randint(len(target), (len(target),))
        model.decoder.reorder_incremental_state_scripting(state, new_order)
        encoder_out, target, full_logits = (
            model.encoder.reorder_encoder_out(encoder_out, new_order),
            target[new_order],
            full_logits[new_order],
        )


@pytest.mark.parametrize("is_cpu", [True, False])
def test_lstm_model_gradients_approximate_fp32_in_bf16(training_setup, monkeypatch, is_cpu):
    def compute_gradients():
        return torch.autograd.grad(
            training_setup.criterion(training_setup.model, training_setup.sample)[0],
            [*training_setup.model.parameters()],
        )

    fp32_gradients = compute_gradients()
    monkeypatch.setattr(training_setup.model, "compute_dtype", "bf16")
    monkeypatch.setattr(torch.Tensor, "is_cpu", is_cpu, raising=False)
    for actual, expected in zip(compute_gradients(), fp32_gradients, strict=True):
        assert 0 < (actual - expected).norm() / expected.norm() < 0.1


def test_lstm_model_exposes_tied_output_projection_to_criterion(training_setup):
    weight = run_model(training_setup.model, training_setup.sample, lambda output: output.weight)
    assert weight is training_setup.model.encoder.embed_tokens.weight


def test_lstm_model_has_separate_embeddings_when_dictionaries_differ(separate_data):
    training_setup = build_training_setup(separate_data, "--arch residual_lstm", TINY_LSTM, RRM)
    assert (
        len(training_setup.model.source_embedding_weight)
        == len(training_setup.task.source_dictionary)
        > len(training_setup.task.target_dictionary)
    )
    assert training_setup.criterion(training_setup.model, training_setup.sample)[0].isfinite()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--arch residual_lstm --decoder-embed-dim 15", "--decoder-embed-dim must be even"),
        ("--arch residual_lstm --encoder-layers 0", "--encoder-layers"),
        ("--arch residual_lstm_attention --dropout 1", "--dropout"),
        ("--arch memn2n_lstm", "--task divgen_dialogue"),
    ],
)
def test_lstm_model_error_names_flag_when_config_is_invalid(joined_data, flags, message):
    with pytest.raises(InputError, match=message):
        build_training_setup(joined_data, flags)
