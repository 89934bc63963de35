"""Each plugin architecture learns the toy task, and gives the same output through every entry point."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.commands import PLUGIN
from tests.support.models import JOINT, RRM, RRM_TRANSFORMER


@pytest.fixture(scope="module")
def generate_result(commands, joined_data, trained_checkpoint):
    return commands.generate(joined_data, trained_checkpoint, "--scoring divgen")


def parse_token_scores(result):
    return [float(score) for line in result.get_column("P") for score in line.split()]


def test_model_learns_toy_task(generate_result):
    pairs = zip(generate_result.get_column("H"), generate_result.get_column("T"), strict=True)
    assert sum(hypothesis == reference for hypothesis, reference in pairs) >= 8  # exact matches, of 13
    assert "13 lines" in generate_result.stdout


def test_generate_output_is_independent_of_batch_size(
    commands, joined_data, trained_checkpoint, generate_result
):
    unbatched = commands.generate(joined_data, trained_checkpoint, "--batch-size 1")
    assert unbatched.get_column("H") == generate_result.get_column("H")
    assert parse_token_scores(unbatched) == pytest.approx(parse_token_scores(generate_result), abs=3e-4)


def test_interactive_matches_generate(commands, joined_data, toy_text, trained_checkpoint, generate_result):
    flags = "--cpu --beam 2 --max-len-b 12 --buffer-size 5 --batch-size 5 --path"
    result = commands.run(
        "interactive",
        joined_data,
        flags,
        trained_checkpoint,
        stdin=(toy_text / "test.src").read_text() + "\n",
    )
    assert result.get_column("H")[:13] == generate_result.get_column("H")
    assert len(result.get_column("H")) == 14  # the empty line is decoded too


def test_from_pretrained_matches_generate_with_only_dictionaries(
    commands, joined_data, toy_text, trained_checkpoint, generate_result, tmp_path
):
    for path in (trained_checkpoint, *joined_data.glob("dict.*")):
        shutil.copy(path, tmp_path)
    code = """
import json, sys
from fairseq.models import BaseFairseqModel
model = BaseFairseqModel.from_pretrained(sys.argv[1], "checkpoint_last.pt", user_dir=sys.argv[2]).eval()
print(json.dumps(model.translate(sys.stdin.read().splitlines(), beam=2, max_len_b=12)))
"""
    result = commands.python(code, tmp_path, PLUGIN, stdin=(toy_text / "test.src").read_text())
    assert json.loads(result.stdout.splitlines()[-1]) == generate_result.get_column("H")


def test_validate_matches_training_loss_without_training_data(commands, joined_data, tmp_path):
    data = shutil.copytree(joined_data, tmp_path / "data")
    (trained,) = commands.train(data, tmp_path, RRM_TRANSFORMER, RRM, "--itf-lambda 0.4").get_records("valid")
    for path in data.glob("train.*"):
        path.unlink()
    flags = "--task translation --cpu --batch-size 5 --log-format json --path"
    validated = commands.run("validate", data, flags, tmp_path / "checkpoint_last.pt").get_records("valid")[
        -1
    ]
    for name in ("valid_loss", "valid_nll_loss", "valid_rrm_loss"):
        assert float(validated[name]) == pytest.approx(float(trained[name]), abs=0.002)


def test_joint_model_rejects_alignment_flags_and_scores_in_ensemble(
    commands, joined_data, stock_checkpoint, tmp_path
):
    commands.train(joined_data, tmp_path, JOINT, "--load-alignments", check=False).assert_fails_with(
        "--load-alignments"
    )
    commands.train(joined_data, tmp_path, JOINT)
    joint = tmp_path / "checkpoint_last.pt"
    commands.generate(joined_data, joint, "--print-alignment", check=False).assert_fails_with(
        "--print-alignment"
    )
    flags = ("--cpu --path", joint, "--replace-unk")
    commands.run("interactive", joined_data, *flags, check=False).assert_fails_with("--replace-unk")
    ensemble = Path(f"{stock_checkpoint}:{joint}")
    assert len(commands.generate(joined_data, ensemble, "--score-reference").get_column("H")) == 13
