import os
import shutil
from pathlib import Path

import pytest
from fairseq.data import Dictionary, data_utils
from hypothesis import given
from hypothesis import strategies as st

from divgen_fairseq.errors import InputError
from tests.support.commands import TINY_TRANSFORMER
from tests.support.models import TRANSFORMER


@pytest.fixture
def data(tmp_path):
    return shutil.copytree(Path(__file__).parents[2] / "stored" / "bpe", tmp_path / "data")


def load_first_sentence(data):
    dictionary = Dictionary.load(str(data / "dict.en.txt"))
    return dictionary.string(data_utils.load_indexed_dataset(str(data / "valid.de-en.en"), dictionary)[0])


def rewrite_dictionary(data, edit_lines):
    path = data / "dict.en.txt"
    path.write_bytes(b"".join(edit_lines(path.read_bytes().splitlines(keepends=True))))


@pytest.mark.parametrize("extension", ["bin", "idx"])
@pytest.mark.parametrize("byte_count", [None, 0, 5, 30])
def test_load_dataset_rejects_missing_or_truncated_file(data, extension, byte_count):
    path = data / f"valid.de-en.en.{extension}"
    os.remove(path) if byte_count is None else os.truncate(path, byte_count)
    with pytest.raises(InputError, match=f"{path.name} .* prepare the data again"):
        load_first_sentence(data)


def test_load_dataset_rejects_different_dictionary_of_same_size(data, monkeypatch):
    expected = load_first_sentence(data)
    rewrite_dictionary(data, reversed)
    with pytest.raises(InputError, match=r"another dict\.en\.txt .* --vocabulary-from"):
        load_first_sentence(data)
    monkeypatch.setenv("DIVGEN_ANY_DICTIONARY", "1")
    assert load_first_sentence(data) != expected


def test_load_dataset_rejects_too_small_dictionary_without_manifest(data):
    (data / "divgen.json").unlink()
    rewrite_dictionary(data, lambda lines: lines[:3])
    with pytest.raises(InputError, match="its dictionary has only 7 symbols"):
        load_first_sentence(data)


@pytest.mark.parametrize(
    "edit_lines",
    [
        lambda lines: [b"\xef\xbb\xbf", *(line.replace(b"\n", b"\r\n") for line in lines), b"\r\n"],
        lambda lines: [*lines, b"<mask> 1\n"],
        lambda lines: [line.split()[0] + b" 1\n" for line in lines],
    ],
    ids=["bom_and_crlf", "appended_symbol", "changed_counts"],
)
def test_load_dataset_accepts_dictionary_edit_that_keeps_ids(data, edit_lines):
    expected = load_first_sentence(data)
    rewrite_dictionary(data, edit_lines)
    assert load_first_sentence(data) == expected


def test_train_rejects_split_without_targets_before_first_epoch(commands, data, tmp_path):
    for path in data.glob("valid.de-en.en.*"):
        path.unlink()
    result = commands.train(data, tmp_path, TRANSFORMER, check=False)
    result.assert_fails_with("valid split has no target side")
    assert not result.get_records("train_inner")


@given(
    st.lists(st.integers(1, 9), max_size=60), st.integers(9, 120), st.sampled_from([1, 3, 8]), st.booleans()
)
def test_batch_by_size_includes_each_index_once_within_max_tokens(lengths, max_tokens, multiple, vectorized):
    indices = list(reversed(range(len(lengths))))
    batches = data_utils.batch_by_size(
        iter(indices),
        lengths.__getitem__,
        num_tokens_vec=[lengths[i] for i in indices] if vectorized else None,
        max_tokens=max_tokens,
        required_batch_size_multiple=multiple,
    )
    assert [index for batch in batches for index in batch] == indices
    assert all(len(batch) * max(lengths[i] for i in batch) <= max_tokens for batch in batches)


def test_generate_keeps_incomplete_last_batch(commands, joined_data, stock_checkpoint):
    assert len(commands.generate(joined_data, stock_checkpoint).get_column("H")) == 13


def test_train_keeps_incomplete_last_batch_of_each_split(commands, joined_data, tmp_path):
    """Both splits end in a batch of 4."""
    flags = "--batch-size 24 --required-batch-size-multiple 12 --max-update 99 --max-epoch 1"
    result = commands.train(joined_data, tmp_path, "--arch transformer", TINY_TRANSFORMER, flags)
    assert sum(float(record["bsz"]) for record in result.get_records("train_inner")) == 256
    assert float(result.get_records("valid")[0]["valid_bsz"]) == 8  # the mean of 12 and 4


def test_train_uses_same_batches_when_resumed_mid_epoch(commands, joined_data, tmp_path):
    def train_losses(directory_name, max_update):
        result = commands.train(
            joined_data, tmp_path / directory_name, TRANSFORMER, "--batch-size 64 --max-update", max_update
        )
        return [record["loss"] for record in result.get_records("train_inner")]

    assert train_losses("resumed", 6) + train_losses("resumed", 10) == train_losses("uninterrupted", 10)
