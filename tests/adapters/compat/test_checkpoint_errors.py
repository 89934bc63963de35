import shutil

import pytest

from tests.support.checkpoints import save_modified_checkpoint
from tests.support.models import TRANSFORMER


def test_commands_reject_dictionaries_of_different_size(commands, separate_data, stock_checkpoint, tmp_path):
    expected = (stock_checkpoint, "other dictionaries", "has 40 symbols", "dictionary 24", "--srcdict")
    commands.generate(separate_data, stock_checkpoint, check=False).assert_fails_with(*expected)
    result = commands.train(
        separate_data, tmp_path, TRANSFORMER, "--finetune-from-model", stock_checkpoint, check=False
    )
    result.assert_fails_with(*expected)


def test_commands_reject_reordered_dictionary_of_same_size(commands, joined_data, stock_checkpoint, tmp_path):
    data = shutil.copytree(joined_data, tmp_path / "data")
    first_line, second_line, *other_lines = (data / "dict.tgt.txt").read_text().splitlines(keepends=True)
    (data / "dict.tgt.txt").write_text("".join([second_line, first_line, *other_lines]))
    expected = (stock_checkpoint, "target dictionary", "DIVGEN_ANY_DICTIONARY")
    commands.generate(data, stock_checkpoint, check=False).assert_fails_with(*expected)
    result = commands.train(
        data, tmp_path, TRANSFORMER, "--finetune-from-model", stock_checkpoint, check=False
    )
    result.assert_fails_with(*expected)
    assert (
        len(commands.generate(data, stock_checkpoint, env={"DIVGEN_ANY_DICTIONARY": "1"}).get_column("H"))
        == 13
    )


def test_generate_accepts_dictionary_with_changed_counts(commands, joined_data, stock_checkpoint, tmp_path):
    data = shutil.copytree(joined_data, tmp_path / "data")
    symbols = (data / "dict.tgt.txt").read_text().split()[::2]
    (data / "dict.tgt.txt").write_text("".join(f"{symbol} 1\n" for symbol in symbols))
    assert len(commands.generate(data, stock_checkpoint).get_column("H")) == 13


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--encoder-ffn-embed-dim 8", "encoder.layers.0.fc1.weight is [32, 16], not [8, 16]"),
        ("--decoder-layers 2", "is missing decoder.layers.1."),
        ("--criterion label_smoothed_cross_entropy", "--finetune-from-model"),
    ],
)
def test_train_names_mismatch_when_resumed_with_different_flags(
    commands, joined_data, stock_checkpoint, tmp_path, flags, expected
):
    result = commands.train(
        joined_data, tmp_path, TRANSFORMER, flags, "--restore-file", stock_checkpoint, check=False
    )
    result.assert_fails_with(stock_checkpoint, expected)


def test_generate_rejects_missing_checkpoint(commands, joined_data):
    commands.generate(joined_data, "missing.pt", check=False).assert_fails_with("missing.pt")


def test_generate_rejects_newer_format_version(commands, joined_data, stock_checkpoint, tmp_path):
    def increment_version(state):
        state["extra_state"]["divgen_format_version"] += 1

    newer_checkpoint = save_modified_checkpoint(stock_checkpoint, tmp_path / "newer.pt", increment_version)
    commands.generate(joined_data, newer_checkpoint, check=False).assert_fails_with(
        newer_checkpoint, "format 2", "Upgrade"
    )
