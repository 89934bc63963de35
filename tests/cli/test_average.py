import argparse
import shutil
import weakref

import pytest
import torch

from divgen_fairseq.adapters.checkpoints import averaging
from divgen_fairseq.adapters.checkpoints.io import load_checkpoint
from divgen_fairseq.cli import main
from tests.support.checkpoints import save_modified_checkpoint
from tests.support.commands import PLUGIN, CommandResult, split_arguments


def save_test_checkpoint(path, value, arch="transformer", dictionary="a", update_count=0, **extra_weights):
    embedding = torch.full((64, 3), float(value))
    weights = {
        "encoder.embedding": embedding,
        "decoder.embedding": embedding,
        "half": torch.tensor([60_000.0, value], dtype=torch.float16),  # two of these overflow in fp16
        "steps": torch.tensor(int(value)),
        "positions._float_tensor": torch.tensor([float("nan")]),
    }
    state = {
        "cfg": {"model": argparse.Namespace(arch=arch)},
        "model": weights | extra_weights,
        "extra_state": {"divgen_dictionaries": {"target": dictionary}},
        "optimizer_history": [{"num_updates": update_count}],
        "last_optimizer_state": {"state": torch.ones(9)},
    }
    torch.save(state, path)
    return path


@pytest.fixture
def run_average(capsys, tmp_path):
    def run_command(*arguments, out=tmp_path / "mean.pt"):
        original_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
        status = main(split_arguments("average", *arguments, "--out", out))
        if status:
            assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_contents
        return CommandResult(status, *capsys.readouterr())

    return run_command


@pytest.mark.parametrize("suffix", ["", "-shard0", "_seed2"])
def test_average_selects_last_epochs_in_numeric_order(run_average, tmp_path, suffix):
    for name, value in {"2": 2, "9": 9, "10": 10, "11": 14, "_best": 50, "_last": 60, "_11_900": 70}.items():
        save_test_checkpoint(tmp_path / f"checkpoint{name}{suffix}.pt", value)
    result = run_average(tmp_path, "--last 3")
    names = [f"checkpoint{epoch}{suffix}.pt" for epoch in (9, 10, 11)]
    assert result.stdout.split()[1:4] == [str(tmp_path / name) for name in names]

    averaged_checkpoint = load_checkpoint(tmp_path / "mean.pt")
    weights = averaged_checkpoint["model"]
    assert torch.equal(weights["encoder.embedding"], torch.full((64, 3), 11.0))
    assert weights["encoder.embedding"].data_ptr() == weights["decoder.embedding"].data_ptr()
    torch.testing.assert_close(weights["half"], torch.tensor([60_000.0, 11], dtype=torch.float16))
    assert weights["steps"] == 14
    assert "last_optimizer_state" not in averaged_checkpoint
    assert averaged_checkpoint["divgen_average"] == {"format_version": 1, "inputs": names}


def test_average_keeps_one_checkpoint_in_memory(run_average, tmp_path, monkeypatch):
    weight_references = []

    def load_and_track(path):
        assert not any(reference() is not None for reference in weight_references)
        checkpoint = load_checkpoint(path)
        weight_references.extend(map(weakref.ref, checkpoint["model"].values()))
        return checkpoint

    monkeypatch.setattr(averaging, "load_checkpoint", load_and_track)
    run_average(*[save_test_checkpoint(tmp_path / f"u{number}.bin", number) for number in (100, 20, 3)])
    averaged_checkpoint = load_checkpoint(tmp_path / "mean.pt")
    assert averaged_checkpoint["divgen_average"]["inputs"] == ["u3.bin", "u20.bin", "u100.bin"]
    assert averaged_checkpoint["model"]["decoder.embedding"][0, 0] == 41


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ({"half": torch.zeros(5)}, "half is of shape (5,)"),
        ({"rrm_head": torch.zeros(5)}, "missing"),
        ({"arch": "lstm"}, "architecture is lstm"),
        ({"dictionary": "b"}, "a different target dictionary"),
        ({"half": torch.tensor([1, float("inf")])}, "diverged"),
        ({"value": 1}, "same weights"),
    ],
)
def test_average_rejects_mismatched_checkpoint(run_average, tmp_path, difference, message):
    second_path = save_test_checkpoint(tmp_path / "checkpoint2.pt", **{"value": 2, **difference})
    run_average(save_test_checkpoint(tmp_path / "checkpoint1.pt", 1), second_path).assert_fails_with(
        second_path, message
    )


def test_average_rejects_truncated_or_corrupt_checkpoint(run_average, tmp_path):
    first_path, second_path = (
        save_test_checkpoint(tmp_path / "checkpoint1.pt", 1),
        save_test_checkpoint(tmp_path / "checkpoint2.pt", 2),
    )
    intact_bytes = second_path.read_bytes()
    second_path.write_bytes(intact_bytes[:-200])
    run_average(first_path, second_path).assert_fails_with(second_path, "is truncated")
    original_bytes, corrupt_bytes = (torch.tensor([value] * 2).numpy().tobytes() for value in (2.0, 3.0))
    second_path.write_bytes(intact_bytes.replace(original_bytes, corrupt_bytes, 1))
    run_average(first_path, second_path).assert_fails_with(second_path, "checksum")


def test_average_rejects_invalid_arguments(run_average, tmp_path):
    first_path = save_test_checkpoint(tmp_path / "checkpoint1.pt", 1)
    run_average(tmp_path).assert_fails_with("--last")
    run_average(tmp_path, "--last 2").assert_fails_with("found 1")
    run_average(tmp_path / "missing.pt").assert_fails_with("missing.pt")
    run_average(first_path, out=first_path).assert_fails_with("--out")
    run_average(first_path, out=tmp_path).assert_fails_with("--out")
    save_test_checkpoint(tmp_path / "checkpoint2_other.pt", 2)
    run_average(tmp_path, "--last 2").assert_fails_with("several runs")


def test_average_of_opposite_shifts_decodes_like_original(
    commands, run_average, stock_checkpoint, joined_data, tmp_path
):
    def save_shifted_checkpoint(name, amount):
        def shift_weights(state):
            state["model"]["decoder.output_projection.weight"][4] += amount

        return save_modified_checkpoint(stock_checkpoint, tmp_path / name, shift_weights)

    def generate_scores(checkpoint):
        rows = commands.generate(joined_data, checkpoint).get_column("P")
        return [float(score) for row in rows for score in row.split()]

    run_average(
        save_shifted_checkpoint("up.pt", torch.arange(16)),
        save_shifted_checkpoint("down.pt", -torch.arange(16)),
    )
    assert generate_scores(tmp_path / "mean.pt") == pytest.approx(generate_scores(stock_checkpoint), abs=1e-3)


@pytest.mark.parametrize("suffix", ["", "_run"])
@pytest.mark.parametrize(("final_update_count", "expected_mean"), [(35, 4.0), (30, 2.5)])
def test_average_includes_final_checkpoint_when_training_stopped_mid_epoch(
    run_average, tmp_path, suffix, final_update_count, expected_mean
):
    for epoch in (1, 2, 3):
        save_test_checkpoint(tmp_path / f"checkpoint{epoch}{suffix}.pt", epoch, update_count=10 * epoch)
    run_average(tmp_path, "--last 2 --include-final").assert_fails_with(f"checkpoint_last{suffix}.pt")
    run_average(tmp_path, "--include-final").assert_fails_with("requires --last")
    save_test_checkpoint(tmp_path / f"checkpoint_last{suffix}.pt", 5, update_count=final_update_count)
    run_average(tmp_path, "--last 2 --include-final")
    assert load_checkpoint(tmp_path / "mean.pt")["model"]["decoder.embedding"][0, 0] == expected_mean


def test_average_replaces_training_checkpoint_only_with_overwrite(run_average, tmp_path):
    first_path, *other_paths = (
        save_test_checkpoint(tmp_path / f"checkpoint{epoch}.pt", epoch) for epoch in (1, 2, 3)
    )
    run_average(*other_paths, out=first_path).assert_fails_with(
        first_path, "--overwrite"
    )  # as `--out checkpoint[0-9].pt` expands
    run_average(*other_paths, "--overwrite", out=first_path)
    assert load_checkpoint(first_path)["model"]["decoder.embedding"][0, 0] == 2.5


def test_average_replaces_stored_average_unless_it_is_an_input(run_average, tmp_path):
    output_path = tmp_path / "mean.pt"
    shutil.copy(PLUGIN.parent / "tests/stored/sentencepiece/checkpoint.pt", output_path)
    inputs = [save_test_checkpoint(tmp_path / f"checkpoint{epoch}.pt", epoch) for epoch in (1, 2)]
    run_average(*inputs)
    assert load_checkpoint(output_path)["model"]["decoder.embedding"][0, 0] == 1.5
    run_average(*inputs, output_path).assert_fails_with("one of the inputs")
