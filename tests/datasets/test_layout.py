import json
import os
import shutil
from pathlib import Path

import pytest

from divgen_fairseq.datasets.dialogue.storage import DialogueExamples
from divgen_fairseq.datasets.layout import DialogueLayout, load_subwords
from divgen_fairseq.errors import InputError

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.fixture
def data_directory(tmp_path):
    return shutil.copytree(STORED_DIRECTORY / "gpt2", tmp_path / "data")


def load_dataset(data_directory):
    """Read every kind of file in the dataset."""
    layout = DialogueLayout(data_directory)
    layout.read_manifest()
    layout.read_symbols()
    layout.read_text("valid", "response")
    DialogueExamples.load(layout, "valid")
    load_subwords(data_directory)


@pytest.mark.parametrize(
    "name", ["divgen.json", "dict.txt", "tokenizer.json", "text/valid.response", "valid.tokens.npy"]
)
def test_layout_reports_file_when_it_is_truncated(data_directory, name):
    load_dataset(data_directory)
    os.truncate(data_directory / name, (data_directory / name).stat().st_size // 2)
    with pytest.raises(InputError, match=name):
        load_dataset(data_directory)


def test_layout_reports_array_when_its_header_is_corrupt(data_directory):
    array_path = data_directory / "valid.tokens.npy"
    array_path.write_bytes(array_path.read_bytes().replace(b"}", b"(", 1))
    with pytest.raises(InputError, match=f"{array_path.name} is missing, corrupt"):
        load_dataset(data_directory)


@pytest.mark.parametrize(
    ("name", "replacement"),
    [
        ("valid.tokens.npy", "gpt2/train.tokens.npy"),
        ("valid.examples.npy", "gpt2/valid.offsets.npy"),
        ("tokenizer.json", "openai-gpt/tokenizer.json"),
        ("dict.txt", "openai-gpt/dict.txt"),
    ],
)
def test_layout_rejects_file_when_it_is_from_another_dataset(data_directory, name, replacement):
    shutil.copy(STORED_DIRECTORY / replacement, data_directory / name)
    with pytest.raises(InputError, match=name.replace("tokens", ".*").replace("examples", ".*")):
        load_dataset(data_directory)


@pytest.mark.parametrize(
    "key", ["format_version", "subwords", "lowercase", "splits", "candidates", "checksums"]
)
@pytest.mark.parametrize("value", [None, float("inf")])
def test_layout_reports_key_when_manifest_is_corrupt(data_directory, key, value):
    manifest_path = data_directory / "divgen.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {key: value}))
    with pytest.raises(InputError, match=f"divgen.json is corrupt: it has no valid {key}"):
        load_dataset(data_directory)
