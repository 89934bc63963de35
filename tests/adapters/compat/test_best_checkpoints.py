from pathlib import Path
from types import SimpleNamespace

import pytest
from fairseq import checkpoint_utils
from fairseq.dataclass.configs import CheckpointConfig

from tests.support.models import TRANSFORMER


def test_save_checkpoint_keeps_best_scores_with_underscore_in_suffix(commands, joined_data, tmp_path):
    flags = "--checkpoint-suffix _run --keep-best-checkpoints 2 --batch-size 256 --max-update 4"
    result = commands.train(joined_data, tmp_path, TRANSFORMER, flags)
    losses = sorted(float(record["valid_loss"]) for record in result.get_records("valid"))
    assert len(losses) == 4
    assert {path.name for path in tmp_path.glob("*.pt")} == {
        "checkpoint_best_run.pt",
        "checkpoint_last_run.pt",
        *(f"checkpoint.best_loss_{loss:.3f}0_run.pt" for loss in losses[:2]),
    }


@pytest.mark.parametrize("suffix", ["", "_lr1e+3"])
@pytest.mark.parametrize("no_last_checkpoints", [False, True])
@pytest.mark.parametrize(
    ("scores", "maximize", "expected"),
    [
        ([1.0, 2.0, 3.0], False, {"1.0000": 1, "2.0000": 2}),
        ([3.0, 1.0, 2.0], True, {"3.0000": 1, "2.0000": 3}),
        ([-1.0, -3.0, -2.0], False, {"-3.0000": 2, "-2.0000": 3}),
        ([1.0, 1.0, 1.0], False, {"1.0000": 1, "1.0001": 2}),
    ],
)
def test_save_checkpoint_keeps_two_best_for_any_score_order(
    tmp_path, suffix, no_last_checkpoints, scores, maximize, expected
):
    cfg = CheckpointConfig(
        save_dir=str(tmp_path),
        keep_best_checkpoints=2,
        maximize_best_checkpoint_metric=maximize,
        no_epoch_checkpoints=True,
        no_last_checkpoints=no_last_checkpoints,
    )

    def write_epoch(path, extra_state):
        Path(path).write_text(str(extra_state["train_iterator"]))
        return path

    trainer = SimpleNamespace(
        data_parallel_rank=0,
        should_save_checkpoint_on_current_rank=True,
        checkpoint_suffix=suffix,
        task=None,
        consolidate_optimizer=lambda: None,
        get_num_updates=lambda: 1,
        save_checkpoint=write_epoch,
    )
    iterator = SimpleNamespace(end_of_epoch=lambda: True, state_dict=lambda: iterator.epoch)
    try:
        for epoch, score in enumerate(scores, 1):
            iterator.epoch = epoch
            checkpoint_utils.save_checkpoint(cfg, trainer, iterator, score)
    finally:
        del checkpoint_utils.save_checkpoint.best
    assert {path.name: int(path.read_text()) for path in tmp_path.glob("checkpoint.best_*")} == {
        f"checkpoint.best_loss_{score}{suffix}.pt": epoch for score, epoch in expected.items()
    }
