"""Splitting an update across accumulation steps or ranks gives the weights of a single batch."""

import pytest

from tests.support.checkpoints import assert_same_weights
from tests.support.models import ITF, JOINT, RRM, RRM_TRANSFORMER, SGD, TRANSFORMER

SETUPS = {
    "itf": f"{TRANSFORMER} {ITF}",
    "rrm_with_itf": f"{RRM_TRANSFORMER} {RRM} --itf-lambda 0.4",
    "joint_rrm": f"{JOINT} {RRM}",
}
# Batches are sorted by length, so the halves differ in tokens and in ITF weight.
HALF_CORPUS_BATCH = "--batch-size 128"


@pytest.fixture(scope="module", params=SETUPS)
def single_batch_run(request, commands, joined_data, tmp_path_factory):
    save_dir, flags = tmp_path_factory.mktemp("single_batch"), f"{SETUPS[request.param]} {SGD}"
    commands.train(joined_data, save_dir, flags, "--batch-size 256")
    return save_dir, flags


def test_update_freq_matches_single_batch(commands, joined_data, single_batch_run, tmp_path):
    expected, flags = single_batch_run
    commands.train(joined_data, tmp_path, flags, HALF_CORPUS_BATCH, "--update-freq 2")
    assert_same_weights(tmp_path, expected, 1e-5)


@pytest.mark.parametrize("backend", ["legacy_ddp", "pytorch_ddp"])
def test_two_ranks_match_single_batch(commands, joined_data, single_batch_run, tmp_path, backend):
    expected, flags = single_batch_run
    commands.train_on_two_ranks(joined_data, tmp_path, flags, HALF_CORPUS_BATCH, backend=backend)
    assert_same_weights(tmp_path, expected, 1e-5)


@pytest.mark.parametrize("flags", ["--rrm-alpha 0", "--find-unused-parameters"])
def test_pytorch_ddp_finds_no_unused_parameter(commands, joined_data, tmp_path, flags):
    model = f"{RRM_TRANSFORMER} {RRM} {SGD} {flags}"
    commands.train(joined_data, tmp_path / "one", model, "--batch-size 256")
    commands.train_on_two_ranks(
        joined_data, tmp_path / "two", model, "--batch-size 64 --update-freq 2", backend="pytorch_ddp"
    )
    assert_same_weights(tmp_path / "one", tmp_path / "two", 1e-5)
