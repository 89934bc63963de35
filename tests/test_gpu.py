"""The GPU code paths. They also run on a simulated GPU: CPU tensors with `is_cpu` patched to False."""

import pytest
import torch
from fairseq import utils

from tests.support.building import TINY_JOINT, build_training_setup
from tests.support.checkpoints import count_embedding_storages, load_last_checkpoint
from tests.support.commands import TINY_TRANSFORMER
from tests.support.gpu import DEVICES, GPU_RUN_OPTIONS, needs_gpu
from tests.support.models import TINY_LSTM

GPT = "--task divgen_dialogue --arch transfertransfo --dropout 0 --attention-dropout 0"
MODEL_FLAGS = {
    "transformer": f"--task divgen_translation --arch rrm_transformer {TINY_TRANSFORMER}",
    "joint": "--task divgen_translation --arch local_joint_attention_iwslt_de_en "
    f"{TINY_JOINT} --dropout 0 --attention-dropout 0",
    "lstm": f"--task divgen_dialogue --arch residual_lstm_attention {TINY_LSTM}",
    "memn2n": f"--task divgen_dialogue --arch memn2n_lstm {TINY_LSTM}",
    "gpt": f"{GPT} --rrm-source divide",
}
CRITERION = "--criterion rrm_cross_entropy --itf-lambda 0.4 --label-smoothing 0.1"


@pytest.fixture
def data(request, model_name):
    if model_name == "gpt":
        return request.getfixturevalue("persona_data")("gpt2")
    return request.getfixturevalue("recall_data" if "dialogue" in MODEL_FLAGS[model_name] else "joined_data")


def compute_flat_gradient(model, criterion, sample):
    loss, _, _ = criterion(model, sample)
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return torch.cat([gradient.flatten().float().cpu() for gradient in gradients])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_name", MODEL_FLAGS)
@pytest.mark.parametrize(("compute_dtype", "tolerance"), [("fp32", 1e-3), ("bf16", 0.08)])
def test_gradients_match_cpu_on_gpu(data, monkeypatch, device, model_name, compute_dtype, tolerance):
    cpu_setup, gpu_setup = (build_training_setup(data, MODEL_FLAGS[model_name], CRITERION) for _ in range(2))
    expected = compute_flat_gradient(cpu_setup.model, cpu_setup.criterion, cpu_setup.sample)
    model, sample = gpu_setup.model, gpu_setup.sample
    model.compute_dtype = compute_dtype
    monkeypatch.setenv("DIVGEN_EMULATE_BF16", "1")
    if device == "cuda":
        model, sample = model.cuda(), utils.move_to_cuda(sample)
    else:
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    actual = compute_flat_gradient(model, gpu_setup.criterion, sample)
    assert 0 < (actual - expected).norm() / expected.norm() < tolerance


def test_fused_attention_gets_no_fully_masked_query_when_padding_exceeds_window(joined_data, monkeypatch):
    setup = build_training_setup(joined_data, MODEL_FLAGS["joint"], "--required-seq-len-multiple 16")
    fused_attention, min_query_biases = torch.nn.functional.scaled_dot_product_attention, []

    def record_attention(query, key, value, bias, dropout_rate):
        min_query_biases.append(bias.amax(-1).min().item())  # 0 if every query has an unmasked key
        return fused_attention(query, key, value, bias, dropout_rate)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record_attention)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    setup.model(**setup.sample["net_input"])
    assert set(min_query_biases) == {0}


@needs_gpu
@pytest.mark.parametrize("model_name", MODEL_FLAGS)
@pytest.mark.parametrize("precision", ["", "--fp16", "--amp", "--compute-dtype bf16"])
def test_train_reduces_loss_and_generate_succeeds_on_gpu(commands, data, tmp_path, model_name, precision):
    model_flags = MODEL_FLAGS[model_name]
    trainer_flags = (
        "--optimizer fused_adam --lr 0.005 --batch-size 16 --max-epoch 6 --log-format json --num-workers 0"
    )
    train_flags = (model_flags, CRITERION, precision, trainer_flags, "--save-dir", tmp_path)
    train_result = commands.run("train", data, *train_flags, **GPU_RUN_OPTIONS)
    first_epoch, *_, last_epoch = train_result.get_records("valid")
    assert float(last_epoch["valid_nll_loss"]) < float(first_epoch["valid_nll_loss"]) - 0.1

    generate_flags = ("--path", tmp_path / "checkpoint_last.pt", *model_flags.split()[:2], "--max-len-b 12")
    penalty_flags = "--repeat-control 1 --rrm-rescore 1" + " --repeat-dialogue 1" * (
        "dialogue" in model_flags
    )
    result = commands.run(
        "generate", data, *generate_flags, penalty_flags, precision, "--num-workers 0", **GPU_RUN_OPTIONS
    )
    assert len(result.get_column("H")) == len(result.get_column("T")) > 0


@needs_gpu
@pytest.mark.parametrize("precision", ["", "--fp16"])
def test_train_stores_tied_embedding_once_on_gpu(commands, joined_data, tmp_path, precision):
    flags = "--share-all-embeddings --optimizer fused_adam --batch-size 16 --max-update 2 --num-workers 0"
    train_flags = (MODEL_FLAGS["transformer"], flags, precision, "--save-dir", tmp_path)
    commands.run("train", joined_data, *train_flags, **GPU_RUN_OPTIONS)
    assert count_embedding_storages(load_last_checkpoint(tmp_path)) == 1
