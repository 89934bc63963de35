import pytest
import torch
from fairseq.models.transformer import TransformerModel

from divgen_fairseq.adapters.models.fairseq_transformer import supports_fast_path
from tests.support.building import build_training_setup
from tests.support.commands import TINY_TRANSFORMER
from tests.support.equations import PAD, assert_same_gradients

ARCH = f"--arch rrm_transformer {TINY_TRANSFORMER} --encoder-layers 2 --decoder-layers 2"


@pytest.mark.parametrize(
    "flags",
    [
        "--share-all-embeddings",
        "--encoder-normalize-before --decoder-normalize-before --activation-fn gelu --left-pad-target",
        "--encoder-learned-pos --decoder-learned-pos --layernorm-embedding --no-scale-embedding",
        "--decoder-learned-pos --max-target-positions 7 --required-seq-len-multiple 8",
        "--no-token-positional-embeddings --encoder-embed-dim 24 --encoder-attention-heads 3",
    ],
)
def test_forward_matches_fairseq_on_fast_path(joined_data, flags):
    setup = build_training_setup(joined_data, ARCH, flags)
    model, net_input, token_mask = setup.model, setup.sample["net_input"], setup.sample["target"] != PAD
    assert supports_fast_path(model)
    actual = model(**net_input)[0][token_mask]
    expected = TransformerModel.forward(model, **net_input)[0][token_mask]
    assert_same_gradients(actual.sin().sum(), expected.sin().sum(), list(model.parameters()))


@pytest.mark.parametrize(
    "flags",
    [
        "--cross-self-attention",
        "--decoder-output-dim 8",
        "--encoder-layerdrop 0.5",
        "--checkpoint-activations",
    ],
)
def test_forward_uses_fairseq_layers_when_fast_path_is_unsupported(joined_data, flags):
    setup = build_training_setup(joined_data, ARCH, flags)
    model, net_input = setup.model.eval(), setup.sample["net_input"]
    assert not supports_fast_path(model)
    assert torch.equal(model(**net_input)[0], TransformerModel.forward(model, **net_input)[0])


@pytest.mark.parametrize("flag", ["--dropout", "--attention-dropout", "--activation-dropout"])
def test_dropout_matches_fairseq_variance_in_training_and_is_off_in_evaluation(joined_data, flag):
    setup = build_training_setup(joined_data, ARCH, flag, "0.3")
    model, net_input, token_mask = setup.model, setup.sample["net_input"], setup.sample["target"] != PAD

    @torch.no_grad()
    def compute_logit_variance(forward):
        logits = torch.stack([forward(model, **net_input)[0][token_mask] for _ in range(40)])
        return logits.var(0).mean().item()

    actual = compute_logit_variance(type(model).forward)
    assert actual == pytest.approx(compute_logit_variance(TransformerModel.forward), rel=0.1)
    model.eval()
    assert torch.equal(model(**net_input)[0], model(**net_input)[0])


def test_rrm_head_is_added_only_by_rrm_criterion_and_changes_no_other_weight(separate_data):
    baseline = build_training_setup(separate_data, ARCH, "--criterion itf_cross_entropy").model
    setup = build_training_setup(separate_data, ARCH, "--criterion rrm_cross_entropy")
    model = setup.model
    assert set(model.state_dict()) - set(baseline.state_dict()) == {"rrm_head.weight", "rrm_head.bias"}
    assert model.rrm_head.weight.shape == (len(setup.task.source_dictionary), 16)
    assert torch.equal(model.decoder.layers[1].fc2.weight, baseline.decoder.layers[1].fc2.weight)

    baseline.load_state_dict(model.state_dict())
    assert model.rrm_head_is_trained
    model.load_state_dict(baseline.state_dict())
    assert not model.rrm_head_is_trained
