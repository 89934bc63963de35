import pytest
import torch
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from fairseq.logging import metrics

from divgen_fairseq.adapters.criterions.model_output import run_model
from tests.support.building import TINY_JOINT, build_training_setup
from tests.support.commands import TINY_TRANSFORMER
from tests.support.equations import (
    PAD,
    assert_same_gradients,
    compute_rrm_term,
    compute_token_losses,
    compute_unlikelihood,
    count_file_tokens,
)

LSTM = "--arch lstm --encoder-embed-dim 8 --decoder-embed-dim 8 --decoder-out-embed-dim 8 --dropout 0"
FCONV = (
    "--arch fconv --encoder-embed-dim 8 --decoder-embed-dim 8 --decoder-out-embed-dim 8 --dropout 0 "
    "--encoder-layers [(8,3)] --decoder-layers [(8,3)]"
)
RRM_TRANSFORMER = f"--arch rrm_transformer {TINY_TRANSFORMER}"
JOINT = f"--arch local_joint_attention_iwslt_de_en {TINY_JOINT} --dropout 0 --attention-dropout 0"
# The flags of each model, and whether the criterion can apply its output projection in chunks.
MODELS = {
    f"--arch transformer {TINY_TRANSFORMER}": True,
    f"--arch transformer {TINY_TRANSFORMER} --adaptive-softmax-cutoff 8 --adaptive-softmax-factor 2": False,
    LSTM: True,
    f"{LSTM} --share-decoder-input-output-embed": True,
    FCONV: False,
    RRM_TRANSFORMER: True,
    JOINT: True,
}


def compute_reference_loss(setup, toy_text, exponent):
    """Return the ITF loss and the sum of its weights, which have a mean of 1 over the training tokens."""
    counts = count_file_tokens(toy_text / "train.tgt", setup.task.target_dictionary)
    target = setup.sample["target"]
    weights = counts.clamp(min=1).double() ** -exponent
    weights = (weights * counts.sum() / (weights * counts).sum())[target] * (target != PAD)
    output = setup.model(**setup.sample["net_input"])
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):  # for the adaptive softmax
        logits = setup.model.get_normalized_probs(output, log_probs=True)
    return (weights * compute_token_losses(logits.double(), target, 0.1)[0]).sum(), weights.sum()


@pytest.mark.parametrize("model", MODELS)
def test_itf_criterion_matches_reference_on_any_model(joined_data, toy_text, model):
    setup = build_training_setup(joined_data, model, "--criterion itf_cross_entropy --label-smoothing 0.1")
    assert run_model(setup.model, setup.sample, lambda output: output.weight is not None) == MODELS[model]
    loss, sample_size, _ = setup.criterion(setup.model, setup.sample)
    expected, expected_size = compute_reference_loss(setup, toy_text, 0.4)
    assert_same_gradients(loss / sample_size, expected / expected_size, list(setup.model.parameters()))


@pytest.mark.parametrize(
    ("model", "data", "distance", "exponent"),
    [
        (RRM_TRANSFORMER, "separate_data", "cosine", 0),
        (f"{RRM_TRANSFORMER} --share-all-embeddings", "joined_data", "euclidean", 0.4),
        (
            f"{RRM_TRANSFORMER} --adaptive-softmax-cutoff 8 --adaptive-softmax-factor 2",
            "joined_data",
            "cosine",
            0.4,
        ),
        (JOINT, "joined_data", "cosine", 0.4),
    ],
)
def test_rrm_criterion_matches_reference(request, toy_text, model, data, distance, exponent):
    flags = f"--label-smoothing 0.1 --rrm-distance {distance} --itf-lambda {exponent}"
    setup = build_training_setup(request.getfixturevalue(data), model, "--criterion rrm_cross_entropy", flags)
    model, inputs = setup.model, setup.sample["net_input"]
    loss, sample_size, log = setup.criterion(model, setup.sample)
    expected, expected_size = compute_reference_loss(setup, toy_text, exponent)
    head_logits = model.rrm_head(model(**inputs, features_only=True)[0])
    embedding = model.encoder.embed_tokens.weight
    term = compute_rrm_term(head_logits, embedding, inputs["src_tokens"], setup.sample["target"], distance)
    assert_same_gradients(
        loss / sample_size, (expected + 0.3 * term) / expected_size, list(model.parameters())
    )
    assert log["rrm_loss"].item() == pytest.approx(term.item(), rel=1e-5)


def test_rrm_criterion_subtracts_mean_source_embedding_with_rrm_center(joined_data, toy_text):
    setup = build_training_setup(
        joined_data, RRM_TRANSFORMER, "--criterion rrm_cross_entropy --label-smoothing 0.1 --rrm-center"
    )
    model, inputs = setup.model, setup.sample["net_input"]
    counts = count_file_tokens(toy_text / "train.src", setup.task.source_dictionary)
    embedding = model.encoder.embed_tokens.weight
    embedding = embedding - embedding.repeat_interleave(counts, 0).mean(0)
    head_logits = model.rrm_head(model(**inputs, features_only=True)[0])
    term = compute_rrm_term(head_logits, embedding, inputs["src_tokens"], setup.sample["target"], "cosine")
    expected = compute_reference_loss(setup, toy_text, 0)[0] + 0.3 * term
    assert_same_gradients(setup.criterion(model, setup.sample)[0], expected, list(model.parameters()))


@pytest.mark.parametrize("model", [RRM_TRANSFORMER, FCONV])
def test_unlikelihood_criterion_matches_reference(joined_data, toy_text, model):
    setup = build_training_setup(
        joined_data, model, "--criterion unlikelihood_cross_entropy --label-smoothing 0.1"
    )
    loss, sample_size, log = setup.criterion(setup.model, setup.sample)
    expected, expected_size = compute_reference_loss(setup, toy_text, 0)
    term = compute_unlikelihood(setup.model(**setup.sample["net_input"])[0], setup.sample["target"]).sum()
    assert_same_gradients(
        loss / sample_size, (expected + term) / expected_size, list(setup.model.parameters())
    )
    assert log["unlikelihood_loss"].item() == pytest.approx(term.item(), rel=1e-5)


@pytest.mark.parametrize(
    "criterion",
    [
        "itf_cross_entropy --itf-lambda 0",
        "rrm_cross_entropy --rrm-alpha 0",
        "unlikelihood_cross_entropy --unlikelihood-alpha 0",
    ],
)
@pytest.mark.parametrize(
    ("flags", "sentence_avg", "prefix"), [("", False, 0), ("--sentence-avg --ignore-prefix-size 1", True, 1)]
)
def test_criteria_equal_fairseq_criterion_when_their_weight_is_zero(
    joined_data, criterion, flags, sentence_avg, prefix
):
    setup = build_training_setup(
        joined_data, RRM_TRANSFORMER, "--label-smoothing 0.1 --report-accuracy --criterion", criterion, flags
    )
    fairseq_criterion = LabelSmoothedCrossEntropyCriterion(
        setup.task, sentence_avg, 0.1, prefix, report_accuracy=True
    )
    (loss, sample_size, log), (expected_loss, expected_size, expected_log) = (
        compute_loss(setup.model, setup.sample) for compute_loss in (setup.criterion, fairseq_criterion)
    )
    shared_parameters = [value for name, value in setup.model.named_parameters() if "rrm_head" not in name]
    assert_same_gradients(loss, expected_loss, shared_parameters)
    assert sample_size == expected_size
    assert {name: float(log[name]) for name in expected_log} == pytest.approx(
        {name: float(value) for name, value in expected_log.items()}
    )
    loss.backward()
    assert all(parameter.grad is not None for parameter in setup.model.parameters())
    with metrics.aggregate(new_root=True) as aggregated_metrics:
        setup.criterion.reduce_metrics([log])
    assert not {"rrm_loss", "unlikelihood_loss"} & set(
        aggregated_metrics
    )  # omitted, not aggregated_metrics as 0


@pytest.mark.parametrize("model", [RRM_TRANSFORMER, JOINT])
@pytest.mark.parametrize("precision", ["bf16", "fp16", "amp"])
def test_rrm_criterion_approximates_fp32_in_mixed_precision(joined_data, model, precision):
    setup = build_training_setup(
        joined_data, model, "--criterion rrm_cross_entropy --itf-lambda 0.4 --label-smoothing 0.1"
    )

    def compute_loss_and_gradient(amp=False):
        with torch.autocast("cpu", torch.float16, enabled=amp):
            loss, sample_size, _ = setup.criterion(setup.model, setup.sample)
        assert loss.dtype == sample_size.dtype == torch.float32
        gradients = torch.autograd.grad(loss, list(setup.model.parameters()))
        return loss.item(), torch.cat([gradient.flatten().float() for gradient in gradients])

    fp32_loss, fp32_gradient = compute_loss_and_gradient()
    if precision == "fp16":
        setup.model.half()
        setup.criterion.half()
    setup.model.compute_dtype = "bf16"  # fp16 and amp take precedence
    loss, gradient = compute_loss_and_gradient(amp=precision == "amp")
    assert loss == pytest.approx(fp32_loss, rel=5e-3)
    assert (
        0 < (gradient - fp32_gradient).norm() / fp32_gradient.norm() < (0.08 if precision == "bf16" else 0.02)
    )
