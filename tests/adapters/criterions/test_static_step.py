import pytest
import torch
from fairseq import utils
from fairseq.optim import build_optimizer
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensorMode

from divgen_fairseq.adapters.criterions import static_step
from divgen_fairseq.errors import InputError
from divgen_fairseq.kernels.flat_gradient import find_flat_gradient
from tests.support.building import build_training_setup
from tests.support.equations import (
    PAD,
    assert_same_gradients,
    compute_joint_attention_logits,
    compute_token_losses,
)
from tests.support.models import ITF, RRM, RRM_TRANSFORMER, TINY_LSTM, TRANSFORMER
from tests.support.static_step import CRITERION, DROPOUT, MODELS, assert_same_outputs, run_step, sample_batch

STATIC = "--training-step static"
# Batch size, source length and target length. In the first shape, all three are equal.
EPOCH_SHAPES = [(8, 8, 8), (5, 11, 3), (2, 20, 30), (24, 3, 17), (16, 16, 9), (3, 50, 41)]


@pytest.mark.parametrize(
    "flags",
    [
        f"{MODELS['transformer']} {ITF}",
        f"{MODELS['transformer']} {CRITERION} --share-all-embeddings --encoder-normalize-before "
        "--decoder-normalize-before --layernorm-embedding --activation-fn gelu",
        f"{MODELS['transformer']} {RRM} --encoder-learned-pos --decoder-learned-pos "
        "--max-source-positions 11 --max-target-positions 11",
        f"{MODELS['joint']} {CRITERION} --rrm-distance euclidean",
        f"{MODELS['joint']} {RRM} --kernel-size-list 2,4,1 --sentence-avg --ignore-prefix-size 1",
        f"{MODELS['joint']} {RRM} --rrm-alpha 0",
    ],
)
def test_static_step_matches_packed_step(joined_data, flags):
    packed, static = (build_training_setup(joined_data, flags, step_flag) for step_flag in ("", STATIC))
    for shape in [(5, 11, 9, False), (1, 2, 2, False), (4, 8, 10, True)]:
        sample = sample_batch(packed, *shape)
        assert_same_outputs(run_step(static, sample), run_step(packed, sample))


def test_static_step_matches_reference_equations_for_joint_attention(joined_data):
    setup = build_training_setup(joined_data, MODELS["joint"], ITF, "--itf-lambda 0", STATIC)
    sample, state_dict, expected = sample_batch(setup, 3, 10, 12), setup.model.state_dict(keep_vars=True), 0
    sentences = (
        sample["net_input"]["src_tokens"],
        sample["net_input"]["prev_output_tokens"],
        sample["target"],
    )
    for padded_sentences in zip(*sentences, strict=True):
        source, prev_output_tokens, target = (tokens[tokens != PAD] for tokens in padded_sentences)
        logits = compute_joint_attention_logits(state_dict, source, prev_output_tokens, 2, [3, 5, 7])
        expected = expected + compute_token_losses(logits, target, 0.1)[0].sum()
    assert_same_gradients(setup.criterion(setup.model, sample)[0], expected, list(setup.model.parameters()))


@pytest.mark.parametrize("model_name", MODELS)
def test_static_step_matches_packed_step_in_bf16_on_simulated_gpu(joined_data, monkeypatch, model_name):
    packed = build_training_setup(joined_data, MODELS[model_name], RRM)
    static = build_training_setup(joined_data, MODELS[model_name], RRM, STATIC, "--compute-dtype bf16")
    expected = run_step(packed, packed.sample)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    assert_same_outputs(run_step(static, packed.sample), expected, 0.08)


def test_fused_adam_scales_and_clips_flat_buffer_after_accumulation(joined_data):
    results = []
    for step_flag in ("", STATIC):
        setup = build_training_setup(joined_data, MODELS["joint"], RRM, "--optimizer fused_adam", step_flag)
        parameters = list(setup.model.parameters())
        optimizer = build_optimizer(setup.cfg.optimizer, parameters)
        for shape in EPOCH_SHAPES[:2]:
            setup.criterion(setup.model, sample_batch(setup, *shape))[0].backward()
        assert (find_flat_gradient(parameters) is not None) == bool(step_flag)
        optimizer.multiply_grads(torch.tensor(0.25))
        results.append([optimizer.clip_grad_norm(0.5), *(parameter.grad for parameter in parameters)])
    assert results[0][0] > 0.5
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("model_name", "backend"), [("transformer", "eager"), ("joint", "aot_eager")])
def test_compiled_step_compiles_each_function_once_over_epoch(joined_data, model_name, backend):
    packed, compiled = (
        build_training_setup(joined_data, MODELS[model_name], CRITERION, step_flag)
        for step_flag in ("", "--training-step compiled")
    )
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    with torch.compiler.set_stance(force_backend=counter):
        for shape in EPOCH_SHAPES:
            sample = sample_batch(packed, *shape)
            assert_same_outputs(run_step(compiled, sample), run_step(packed, sample))
    assert counter.frame_count == 4  # a source layer, a target layer, cross-entropy and RRM


def run_on_fake_tensors(setup, device):
    """Run a training step on tensors that have no values, so that reading one raises an exception.

    Using a real tensor, as a copy from the host would, raises one too.
    """
    setup.criterion(setup.model, setup.sample)  # counts the tokens
    with FakeTensorMode():

        def convert_tensor(tensor):
            fake_tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
            return fake_tensor.requires_grad_(tensor.requires_grad)

        for module in [*setup.model.modules(), setup.criterion]:
            for attributes in (module._parameters, module._buffers, vars(module)):
                tensors = {name: value for name, value in attributes.items() if torch.is_tensor(value)}
                attributes.update({name: convert_tensor(tensor) for name, tensor in tensors.items()})
        setup.criterion._static_steps.clear()
        loss, _, _ = setup.criterion(setup.model, utils.apply_to_sample(convert_tensor, setup.sample))
        if device == "cpu" or torch.cuda.is_available():
            loss.backward()
    return loss


@pytest.fixture(params=["cpu", "cuda"])
def fake_device(request, monkeypatch):
    """Without a GPU, autograd rejects fake CUDA tensors, so only a simulated GPU has a backward pass."""
    # fairseq's position embedding stores a shape in a CPU tensor, which it reads without the GPU.
    monkeypatch.setattr(torch.onnx.operators, "shape_as_tensor", lambda tensor: tensor.shape)
    if request.param == "cpu":
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    elif not torch.backends.cuda.is_built():
        pytest.skip("needs a CUDA build of torch")
    elif not torch.cuda.is_available():
        monkeypatch.setattr(static_step, "compute_flat_gradient", lambda loss, _parameters: loss.detach())
    return request.param


@pytest.mark.parametrize("model_name", MODELS)
def test_static_step_reads_no_value_on_host(joined_data, fake_device, model_name):
    setup = build_training_setup(joined_data, MODELS[model_name], CRITERION, DROPOUT, STATIC)
    loss = run_on_fake_tensors(setup, fake_device)
    assert (loss.device.type, loss.shape) == (fake_device, ())


def test_packed_step_fails_on_fake_tensors(joined_data, fake_device):
    setup = build_training_setup(joined_data, MODELS["joint"], CRITERION, DROPOUT)
    with pytest.raises(DynamicOutputShapeException, match="nonzero"):
        run_on_fake_tensors(setup, fake_device)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{TRANSFORMER} {ITF}", "needs the plugin's Transformer layers"),
        (f"--arch residual_lstm_attention {TINY_LSTM} {ITF}", "needs the plugin's Transformer layers"),
        (f"{RRM_TRANSFORMER} {ITF} --encoder-layerdrop 0.1", "LayerDrop"),
        (f"{RRM_TRANSFORMER} {ITF} --load-alignments", "Remove --load-alignments"),
        (f"{RRM_TRANSFORMER} --criterion unlikelihood_cross_entropy", "needs a loss with static shapes"),
        (f"{RRM_TRANSFORMER} {ITF} --training-step compiled_graph", "needs a CUDA device"),
    ],
)
def test_static_step_rejects_unsupported_configuration(joined_data, flags, message):
    with pytest.raises(InputError, match=message):
        setup = build_training_setup(joined_data, STATIC, flags)
        setup.criterion(setup.model, setup.sample)
