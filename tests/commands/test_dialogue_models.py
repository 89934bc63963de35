"""Training and decoding of the LSTM dialogue models with fairseq's commands."""

from pathlib import Path

import pytest

from divgen_fairseq.fileio.text import read_lines
from tests.support.checkpoints import assert_same_weights
from tests.support.models import RRM, TINY_LSTM

TRAINING_FLAGS = (
    "--task divgen_dialogue --encoder-layers 1 --decoder-layers 1 --decoder-embed-dim 32 --dropout 0 "
    "--criterion itf_cross_entropy --optimizer fused_adam --lr 0.005 --clip-norm 1 --batch-size 32 "
    "--max-update 160 --adam-betas 0.9,0.98 --save-interval 50 --disable-validation --log-interval 100"
)
HYDRA_CONFIG = """# @package _group_
common: {{cpu: true}}
task: {{_name: divgen_dialogue, data: {data}}}
model: {{_name: {arch}, decoder_embed_dim: 8}}
criterion: {{_name: cross_entropy}}
optimizer: {{_name: adam}}
lr_scheduler: {{_name: fixed}}
optimization: {{lr: [0.005], max_update: 2}}
dataset: {{batch_size: 16, num_workers: 0, disable_validation: true}}
checkpoint: {{save_dir: {save_dir}/yaml}}
"""


def compute_recall_accuracy(commands, data, checkpoint, *flags):
    responses = commands.generate(data, checkpoint, "--task divgen_dialogue --beam 1", *flags).get_column("D")
    pairs = zip(responses, read_lines(data / "text" / "test.response"), strict=True)
    answers = [(response, reference) for response, reference in pairs if reference.isdigit()]
    return sum(response == reference for response, reference in answers) / len(answers)


@pytest.fixture(scope="module")
def memn2n(commands, recall_data, tmp_path_factory):
    save_dir = tmp_path_factory.mktemp("memn2n")
    commands.train(recall_data, save_dir, "--arch memn2n_lstm", TRAINING_FLAGS)
    return save_dir / "checkpoint_last.pt"


def test_memn2n_recalls_earlier_turn_only_with_history(commands, recall_data, memn2n):
    assert compute_recall_accuracy(commands, recall_data, memn2n) > 0.95
    assert compute_recall_accuracy(commands, recall_data, memn2n, "--history-turns 0") < 0.5  # chance is 0.25


@pytest.mark.parametrize("arch", ["residual_lstm", "residual_lstm_attention"])
def test_residual_lstm_scores_at_chance_on_recall_task(commands, recall_data, tmp_path, arch):
    commands.train(recall_data, tmp_path, "--arch", arch, TRAINING_FLAGS)
    assert 0.1 < compute_recall_accuracy(commands, recall_data, tmp_path / "checkpoint_last.pt") < 0.5


def test_memn2n_finetunes_with_rrm_on_two_ranks_and_decodes_with_all_processors(
    commands, recall_data, tmp_path
):
    model = ("--task divgen_dialogue --arch memn2n_lstm", TINY_LSTM)
    commands.train(recall_data, tmp_path / "baseline", *model)  # under fairseq's own cross_entropy
    start = ("--finetune-from-model", tmp_path / "baseline" / "checkpoint_last.pt")
    flags = (*model, *start, RRM, "--itf-lambda 0.4 --compute-dtype bf16")
    commands.train_on_two_ranks(
        recall_data, tmp_path, *flags, backend="pytorch_ddp", env={"DIVGEN_EMULATE_BF16": "1"}
    )
    processor_flags = (
        "--mmi-lambda 0.3 --repeat-suppressor 1 --repeat-control 1 --rrm-rescore 1 --gen-subset valid"
    )
    decoding = (recall_data, tmp_path / "checkpoint_last.pt", "--task divgen_dialogue", processor_flags)
    batched, unbatched = (
        commands.generate(*decoding, f"--batch-size {size}").get_column("H") for size in (64, 1)
    )
    assert len(batched) == 72
    assert batched == unbatched


@pytest.mark.parametrize("arch", ["residual_lstm_attention", "memn2n_lstm"])
def test_lstm_architecture_is_same_under_hydra(commands, recall_data, tmp_path, arch):
    (tmp_path / "tiny.yaml").write_text(HYDRA_CONFIG.format(arch=arch, data=recall_data, save_dir=tmp_path))
    commands.run("hydra-train", "--config-dir", tmp_path, "--config-name tiny")
    flags = ("--task divgen_dialogue --arch", arch, "--decoder-embed-dim 8 --disable-validation")
    commands.train(recall_data, tmp_path / "flags", *flags)
    assert_same_weights(tmp_path / "yaml", tmp_path / "flags")


def test_stored_memn2n_chats_without_its_data(commands):
    checkpoint = Path(__file__).parents[1] / "stored" / "recall" / "memn2n_lstm.pt"
    contexts = "x=3\ny=7\nx?\n\ny=5\nx=2\ny?\n"
    result = commands.run(
        "interactive", ". --task divgen_dialogue --beam 1 --cpu --path", checkpoint, stdin=contexts
    )
    assert result.get_column("D") == ["ok ok", "ok ok", "3", "ok ok", "ok ok", "5"]
