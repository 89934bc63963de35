"""Stored checkpoints of upstream fairseq and fairseq-fixed still decode and resume as recorded."""

import json
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.parametrize(
        "path", sorted((Path(__file__).parents[1] / "stored").glob("*.pt")), ids=lambda path: path.stem
    ),
]


def read_expected(path):
    return json.loads(path.with_suffix(".json").read_text())


def test_stored_checkpoint_decodes_recorded_output(commands, joined_data, path):
    assert commands.generate(joined_data, path).get_column("H") == read_expected(path)["translations"]


def test_stored_checkpoint_resumes_with_optimizer_state(commands, joined_data, tmp_path, path):
    expected = read_expected(path)
    max_update = max(map(int, expected["later_updates"]))
    result = commands.train(
        joined_data, tmp_path, expected["flags"], "--restore-file", path, "--max-update", max_update
    )
    losses = {record["num_updates"]: float(record["loss"]) for record in result.get_records("train_inner")}
    assert losses == pytest.approx(expected["later_updates"], abs=0.002)
