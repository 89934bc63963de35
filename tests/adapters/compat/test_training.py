import shutil

import torch

from divgen_fairseq_compat.serialization import load_weights_only
from tests.support.models import TRANSFORMER

# An epoch is one update. With a learning rate of 0, no validation improves on the first.
EARLY_STOPPING_FLAGS = f"{TRANSFORMER} --batch-size 256 --lr 0 --stop-min-lr -1 --patience 3 --max-update 20"


def test_early_stopping_ends_at_same_epoch_when_resumed(commands, joined_data, tmp_path):
    def train_epochs(directory_name, *flags):
        result = commands.train(joined_data, tmp_path / directory_name, EARLY_STOPPING_FLAGS, *flags)
        return [record["epoch"] for record in result.get_records("valid")]

    assert train_epochs("resumed", "--max-epoch 2") == [1, 2]
    assert train_epochs("resumed") == [3, 4]
    assert train_epochs("resumed") == []
    assert train_epochs("resumed", "--patience 4") == [5]
    last_checkpoint = tmp_path / "resumed" / "checkpoint_last.pt"
    assert train_epochs("fine_tuned", "--finetune-from-model", last_checkpoint) == [1, 2, 3, 4]


def test_train_leaves_checkpoint_unchanged_when_max_update_is_reached(
    commands, joined_data, stock_checkpoint, tmp_path
):
    last_checkpoint = tmp_path / stock_checkpoint.name
    shutil.copy(stock_checkpoint, last_checkpoint)
    result = commands.train(joined_data, tmp_path, TRANSFORMER, "--max-update 48")
    assert not result.get_records("train_inner")
    assert last_checkpoint.read_bytes() == stock_checkpoint.read_bytes()


def test_train_rejects_missing_restore_file_except_last_checkpoint(commands, joined_data, tmp_path):
    def train_from_checkpoint(name, flag="--restore-file"):
        return commands.train(joined_data, tmp_path, TRANSFORMER, flag, tmp_path / name, check=False)

    for flag in ("--restore-file", "--continue-once"):
        train_from_checkpoint("checkpoint7.pt", flag).assert_fails_with("checkpoint7.pt", flag)
    assert len(train_from_checkpoint("checkpoint_last.pt").get_records("train_inner")) == 2


def test_stop_time_counts_resumed_run_but_not_pretrained_model(commands, joined_data, tmp_path):
    def count_updates(directory_name, *flags):
        result = commands.train(joined_data, tmp_path / directory_name, TRANSFORMER, *flags)
        return len(result.get_records("train_inner"))

    assert count_updates("first", "--stop-time-hours 1e-9") == 1
    last_checkpoint = tmp_path / "first" / "checkpoint_last.pt"
    with last_checkpoint.open("rb") as file:
        checkpoint = load_weights_only(file)
    checkpoint["extra_state"]["previous_training_time"] = 2 * 3600
    torch.save(checkpoint, last_checkpoint)

    assert count_updates("first", "--stop-time-hours 1") == 0
    assert count_updates("fine_tuned", "--stop-time-hours 1 --finetune-from-model", last_checkpoint) == 2
    assert count_updates("first", "--stop-time-hours 3") == 1


def test_train_suggests_compute_dtype_for_bf16_without_tpu(commands, joined_data, tmp_path):
    result = commands.train(joined_data, tmp_path, TRANSFORMER, "--bf16", check=False)
    result.assert_fails_with("--bf16", "--compute-dtype bf16")
