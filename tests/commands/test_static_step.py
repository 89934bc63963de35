"""`--training-step static` under `fairseq-train` gives the weights of the packed step."""

import pytest
import torch

from tests.support.checkpoints import assert_same_weights, load_last_checkpoint
from tests.support.models import JOINT, RRM

# A large eps keeps Adam sensitive to the gradient's scale, and insensitive to rounding.
FLAGS = f"{JOINT} {RRM} --itf-lambda 0.4 --optimizer fused_adam --adam-eps 0.1 --lr 0.05 --disable-validation"
STATIC = "--training-step static"
# An epoch has three batches, so on two ranks it has a dummy batch.
BATCHES = "--batch-size 88"


@pytest.fixture(scope="module")
def packed_run(commands, joined_data, tmp_path_factory):
    save_dir = tmp_path_factory.mktemp("packed")
    commands.train(joined_data, save_dir, FLAGS, "--batch-size 256 --max-update 3")
    return save_dir


@pytest.mark.parametrize("backend", ["legacy_ddp", "pytorch_ddp"])
def test_static_step_matches_packed_step_on_two_ranks_with_dummy_batch(
    commands, joined_data, packed_run, tmp_path, backend
):
    flags = (FLAGS, STATIC, BATCHES, "--update-freq 2 --max-update 3")
    commands.train_on_two_ranks(joined_data, tmp_path, *flags, backend=backend)
    assert_same_weights(tmp_path, packed_run, 1e-5)


def test_checkpoint_resumes_from_either_step(commands, joined_data, packed_run, tmp_path):
    for update_count, step_flag in enumerate([STATIC, "", STATIC], 1):
        commands.train(
            joined_data, tmp_path, FLAGS, step_flag, BATCHES, "--update-freq 3 --max-update", update_count
        )
    assert_same_weights(tmp_path, packed_run, 1e-5)
    actual, expected = (
        load_last_checkpoint(save_dir)["last_optimizer_state"]["state"] for save_dir in (tmp_path, packed_run)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def test_static_step_rejects_fp16_without_traceback(commands, joined_data, tmp_path):
    flags = (FLAGS, STATIC, "--fp16 --fp16-no-flatten-grads")
    result = commands.train(joined_data, tmp_path, *flags, check=False)
    result.assert_fails_with("--training-step static has no loss scaling", "--compute-dtype auto")
