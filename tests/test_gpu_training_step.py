"""`--training-step` on a GPU. The tests of CUDA graphs also run on a simulation of them."""

import gc

import pytest
import torch
from fairseq import utils

from divgen_fairseq.errors import InputError
from divgen_fairseq.kernels import cuda_graph
from tests.support.building import build_training_setup
from tests.support.checkpoints import assert_same_weights
from tests.support.gpu import DEVICES, GPU_RUN_OPTIONS, needs_gpu
from tests.support.models import RRM
from tests.support.simulated_graph import simulate_cuda_graphs
from tests.support.static_step import CRITERION, DROPOUT, MODELS, assert_same_outputs, run_step, sample_batch

# Two padded shapes, each of which is captured, verified and replayed, with a different batch every time.
SHAPES = [(4, 5, 7), (3, 12, 9), (3, 16, 10), (4, 8, 3), (4, 2, 6), (3, 9, 15)]


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    if request.param == "cuda":
        return "cuda"
    monkeypatch.setenv("DIVGEN_EMULATE_BF16", "1")
    simulate_cuda_graphs(monkeypatch)
    return "cpu"


@pytest.fixture(autouse=True)
def reset_gpu_state():
    if torch.cuda.is_available():
        torch.compiler.reset()  # the models of all tests together would reach the recompilation limit
        gc.collect()  # destroying an earlier test's graph during a capture would invalidate the capture


def run_steps(data, device, *flags):
    """Return the outputs of a step on each of `SHAPES`, and change the weights between steps."""
    setup, outputs = build_training_setup(data, *flags), []
    setup.model.to(device)
    for index, shape in enumerate(SHAPES):
        torch.manual_seed(index)
        sample = sample_batch(setup, *shape)
        with torch.autocast(device, enabled=False):  # as in fairseq's `train_step`, it retains cached casts
            outputs.append(run_step(setup, utils.apply_to_sample(lambda tensor: tensor.to(device), sample)))
        for parameter in setup.model.parameters():
            parameter.data.mul_(0.9)
    return outputs


@pytest.mark.parametrize(
    ("model_name", "flags"), [("transformer", f"{RRM} --compute-dtype bf16"), ("joint", CRITERION)]
)
def test_graphed_step_matches_eager_step_with_dropout(joined_data, device, model_name, flags):
    eager_outputs, graphed_outputs = (
        run_steps(joined_data, device, MODELS[model_name], flags, DROPOUT, f"--training-step {step}")
        for step in ("static", "static_graph")
    )
    for actual, expected in zip(graphed_outputs, eager_outputs, strict=True):
        assert_same_outputs(actual, expected, 0.01 if device == "cuda" else 0)


def test_graphed_step_rejects_graph_that_contains_host_value(joined_data, device):
    setup = build_training_setup(joined_data, MODELS["joint"], RRM, "--training-step static_graph")
    setup.model.to(device)
    sample = utils.apply_to_sample(lambda tensor: tensor.to(device), setup.sample)
    setup.criterion(setup.model, sample)
    setup.criterion.alpha *= 10
    with pytest.raises(InputError, match=r"differs from the eager step.* Use --training-step static\."):
        setup.criterion(setup.model, sample)


def test_graphed_function_runs_python_only_until_verified_or_beyond_graph_limit(device, monkeypatch):
    monkeypatch.setattr(cuda_graph, "MAX_GRAPH_COUNT", 1)
    eager_lengths = []

    def compute_sum(values):
        eager_lengths.append(len(values))
        return {"sum": values.sum()}

    function = cuda_graph.GraphedFunction(compute_sum)
    outputs = [
        function(torch.full((length,), float(value), device=device))
        for value, length in enumerate([2, 3, 2, 2, 3, 2], 1)
    ]
    assert [output["sum"].item() for output in outputs] == [2, 6, 6, 8, 15, 12]
    assert eager_lengths == [2, 2, 3, 2, 3]  # warmup, capture, no graph, verification, no graph


@needs_gpu
@pytest.mark.parametrize("model_name", MODELS)
@pytest.mark.parametrize(
    ("step", "compute_dtype", "tolerance"),
    [("static", "fp32", 1e-3), ("static", "auto", 0.1), ("compiled_graph", "auto", 0.1)],
)
def test_step_matches_packed_cpu_step_on_gpu(joined_data, model_name, step, compute_dtype, tolerance):
    flags = (MODELS[model_name], RRM, "--itf-lambda 0.4 --rrm-center")
    expected_outputs = run_steps(joined_data, "cpu", *flags)
    outputs = run_steps(
        joined_data, "cuda", *flags, f"--training-step {step} --compute-dtype {compute_dtype}"
    )
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        assert_same_outputs(actual, expected, tolerance)


@needs_gpu
@pytest.mark.parametrize("model_name", MODELS)
def test_static_step_does_not_synchronize_on_gpu(joined_data, model_name):
    setup = build_training_setup(
        joined_data, MODELS[model_name], CRITERION, DROPOUT, "--training-step static"
    )
    model, sample = setup.model.cuda(), utils.move_to_cuda(setup.sample)
    setup.criterion(model, sample)  # copies the token counts to the GPU
    torch.cuda.set_sync_debug_mode("error")
    try:
        setup.criterion(model, sample)[0].backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@needs_gpu
def test_train_gives_same_weights_with_and_without_graphs_on_gpu(commands, joined_data, tmp_path):
    flags = (
        f"{MODELS['joint']} {CRITERION} {DROPOUT} --optimizer fused_adam --adam-eps 0.1 --lr 0.05 "
        "--batch-size 16 --update-freq 2 --max-update 12 --num-workers 0"
    )
    for step in ("compiled", "compiled_graph"):
        step_flags = ("--training-step", step, "--save-dir", tmp_path / step)
        commands.run("train", joined_data, flags, *step_flags, **GPU_RUN_OPTIONS)
    assert_same_weights(tmp_path / "compiled", tmp_path / "compiled_graph", 1e-3)
