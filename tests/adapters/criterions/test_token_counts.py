import torch

from divgen_fairseq.adapters.criterions.token_counts import count_split_tokens
from tests.support.building import build_training_setup
from tests.support.equations import count_file_tokens
from tests.support.models import LSTM
from tests.support.toy_corpus import binarize_corpus


def test_count_split_tokens_sums_all_shards(commands, joined_data, toy_text, tmp_path):
    task = build_training_setup(joined_data, LSTM).task
    expected = count_file_tokens(toy_text / "train.tgt", task.target_dictionary)
    assert torch.equal(count_split_tokens(task, "train"), expected)

    lazy_data = binarize_corpus(commands, toy_text, tmp_path, "--joined-dictionary --dataset-impl lazy")
    task = build_training_setup(f"{joined_data}:{lazy_data}", LSTM).task
    task.load_dataset("train")
    active_dataset = task.dataset("train")
    assert torch.equal(count_split_tokens(task, "train"), 2 * expected)
    assert task.dataset("train") is active_dataset


def test_count_split_tokens_preserves_file_offset_of_active_dataset(commands, toy_text, tmp_path):
    lazy_data = binarize_corpus(commands, toy_text, tmp_path, "--dataset-impl lazy")
    task = build_training_setup(lazy_data, LSTM, "--dataset-impl lazy").task
    task.load_dataset("train")
    task.dataset("train")[0]
    data_file = task.dataset("train").tgt.data_file
    offset = data_file.tell()
    expected = count_file_tokens(toy_text / "train.tgt", task.target_dictionary)
    assert torch.equal(count_split_tokens(task, "train"), expected)
    assert data_file.tell() == offset
