import pytest

from tests.support.checkpoints import assert_same_weights
from tests.support.commands import TINY_TRANSFORMER
from tests.support.models import RRM, RRM_TRANSFORMER, SGD, TRANSFORMER


def test_train_runs_fairseq_model_with_pytorch_ddp_on_cpu(commands, joined_data, tmp_path):
    result = commands.train_on_two_ranks(
        joined_data, tmp_path, "--arch transformer", TINY_TRANSFORMER, backend="pytorch_ddp"
    )
    assert [record["bsz"] for record in result.get_records("train_inner")] == ["32", "32"]


def test_train_rejects_world_size_above_gpu_count(commands, joined_data, tmp_path):
    flags = f"--arch transformer {TINY_TRANSFORMER} --distributed-world-size 2"
    commands.train(joined_data, tmp_path, flags, check=False).assert_fails_with("0 GPUs", "torchrun")


def test_train_rejects_single_slurm_task_without_gpus(commands, joined_data, tmp_path):
    (tmp_path / "scontrol").write_text("#!/bin/sh\necho localhost\n")
    (tmp_path / "scontrol").chmod(0o755)
    slurm_env = {"SLURM_JOB_NODELIST": "node", "SLURM_NNODES": "1", "SLURM_NTASKS": "1", "SLURM_NODEID": "0"}
    flags = f"--arch transformer {TINY_TRANSFORMER} --distributed-world-size 2 --distributed-port 29500"
    result = commands.train(
        joined_data, tmp_path, flags, check=False, env={**slurm_env, "PATH": str(tmp_path)}
    )
    result.assert_fails_with("is 2", "0 GPUs")


@pytest.mark.parametrize(
    ("model_flags", "backend"),
    [
        (f"{TRANSFORMER} --criterion cross_entropy", "legacy_ddp"),
        (f"{RRM_TRANSFORMER} {RRM} --itf-lambda 0.4", "pytorch_ddp"),
    ],
    ids=["upstream", "rrm_with_itf"],
)
def test_train_step_matches_one_rank_when_batches_divide_unevenly(
    commands, joined_data, tmp_path, model_flags, backend
):
    # 256 sentences make 7 batches, so the second update of rank 1 is one real batch and one dummy batch.
    flags = f"{model_flags} {SGD} --batch-size 40 --max-update 3"
    expected = commands.train(joined_data, tmp_path / "one", flags, "--update-freq 4")
    actual = commands.train_on_two_ranks(
        joined_data, tmp_path / "two", flags, "--update-freq 2", backend=backend
    )
    for key in ("gnorm", "loss", "wpb", "bsz"):
        expected_values, actual_values = (
            [float(record[key]) for record in result.get_records("train_inner")]
            for result in (expected, actual)
        )
        assert actual_values == pytest.approx(expected_values, abs=2e-3), key
    assert sum(actual_values[:2]) == 256
    assert_same_weights(tmp_path / "one", tmp_path / "two", 1e-5)
