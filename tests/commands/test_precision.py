"""Each kind of mixed precision that runs on a CPU approximates the fp32 run."""

import pytest
import torch

from divgen_fairseq.adapters.options import EMULATE_BF16, _has_arm_bf16, has_fast_bf16
from tests.support.models import JOINT, LSTM, RRM, RRM_TRANSFORMER, TINY_LSTM

TRAINING_FLAGS = f"{RRM} --itf-lambda 0.4 --optimizer fused_adam --max-update 3"
EMULATION, NO_EMULATION = ({EMULATE_BF16: value} for value in "10")
CPU = torch.device("cpu")
without_bf16_instructions = pytest.mark.skipif(
    has_fast_bf16(CPU) or _has_arm_bf16(CPU), reason="this CPU has bf16 instructions"
)


def get_logged_values(result):
    return [
        float(record[name])
        for record in result.get_records("train_inner")
        for name in ("loss", "rrm_loss", "gnorm")
    ]


@pytest.fixture(scope="module", params=[RRM_TRANSFORMER, JOINT], ids=["transformer", "joint"])
def fp32_run(request, commands, joined_data, tmp_path_factory):
    return request.param, get_logged_values(
        commands.train(joined_data, tmp_path_factory.mktemp("fp32"), request.param, TRAINING_FLAGS)
    )


@pytest.mark.parametrize(
    "precision",
    [
        "--compute-dtype bf16",
        "--fp16 --fp16-no-flatten-grads --fp16-init-scale 4",  # flattening requires a GPU
        "--memory-efficient-fp16 --fp16-init-scale 4",
        "--amp",  # without a GPU it casts nothing, but runs a separate code path of the trainer
    ],
)
def test_mixed_precision_training_matches_fp32(commands, joined_data, tmp_path, fp32_run, precision):
    model, expected = fp32_run
    assert len(expected) == 9
    assert get_logged_values(
        commands.train(joined_data, tmp_path, model, TRAINING_FLAGS, precision, env=EMULATION)
    ) == pytest.approx(expected, rel=0.05)


@without_bf16_instructions
@pytest.mark.parametrize("model", [JOINT, f"--arch residual_lstm {TINY_LSTM}"], ids=["joint", "lstm"])
def test_train_suggests_auto_dtype_without_bf16_instructions(commands, joined_data, tmp_path, model):
    result = commands.train(
        joined_data, tmp_path, model, "--compute-dtype bf16", env=NO_EMULATION, check=False
    )
    result.assert_fails_with("--compute-dtype auto")
    assert result.get_records("train_inner") == []


@without_bf16_instructions
@pytest.mark.parametrize("model", [JOINT, LSTM], ids=["joint", "stock_lstm"])
def test_generate_suggests_auto_dtype_without_bf16_instructions(commands, joined_data, tmp_path, model):
    commands.train(joined_data, tmp_path, model)
    flags = (tmp_path / "checkpoint_last.pt", "--task divgen_translation --compute-dtype bf16")
    result = commands.generate(joined_data, *flags, env=NO_EMULATION, check=False)
    result.assert_fails_with("--compute-dtype auto")
    assert result.get_column("H") == []


def test_validate_accepts_bf16_checkpoint_on_any_cpu(commands, joined_data, tmp_path):
    flags = "--task divgen_translation --compute-dtype bf16"
    trained = commands.train(joined_data, tmp_path, JOINT, flags, env=EMULATION)
    flags = (
        "--path",
        tmp_path / "checkpoint_last.pt",
        "--cpu --batch-size 16 --log-format json --num-workers 0",
    )
    validated = commands.run("validate", joined_data, "--task translation", *flags, env=NO_EMULATION)
    expected = float(trained.get_records("valid")[-1]["valid_loss"])
    assert float(validated.get_records("valid")[-1]["valid_loss"]) == pytest.approx(expected, abs=0.05)
