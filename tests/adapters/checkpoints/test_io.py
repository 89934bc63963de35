import argparse
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from fairseq import checkpoint_utils
from fairseq.logging import meters

from divgen_fairseq.adapters.checkpoints.io import load_checkpoint
from divgen_fairseq.errors import InputError


def save_test_checkpoint(path, legacy_format=False, **extra_state):
    state = {
        "args": argparse.Namespace(arch="x"),
        "model": {"w": torch.ones(999)},
        "extra_state": extra_state,
    }
    torch.save(state, path, _use_new_zipfile_serialization=not legacy_format)
    return path


@pytest.mark.parametrize(
    ("old_module", "new_module"), [(b"numpy._core", b"numpy.core"), (b"numpy.core", b"numpy._core")]
)
def test_load_checkpoint_accepts_both_numpy_versions_and_legacy_meters(tmp_path, old_module, new_module):
    path = save_test_checkpoint(
        tmp_path / "c.pt", True, counts=np.arange(3), bleu=np.float64(2.5), loss=meters.AverageMeter()
    )
    modified_bytes = path.read_bytes().replace(old_module, new_module)
    path.write_bytes(modified_bytes.replace(b"fairseq.logging.meters", b"fairseq.meters"))
    state = load_checkpoint(path)["extra_state"]
    assert (state["counts"].tolist(), state["bleu"], state["loss"].count) == ([0, 1, 2], 2.5, 0)


@pytest.mark.parametrize("legacy_format", [False, True])
@pytest.mark.parametrize("size_fraction", [0, 0.01, 0.5, 0.99])
def test_load_checkpoint_rejects_truncated_file(tmp_path, size_fraction, legacy_format):
    path = save_test_checkpoint(tmp_path / "c.pt", legacy_format)
    os.truncate(path, int(path.stat().st_size * size_fraction))
    with pytest.raises(InputError, match=r"c\.pt is truncated"):
        load_checkpoint(path)


@pytest.mark.parametrize(
    "load", [load_checkpoint, lambda path: checkpoint_utils.load_checkpoint_to_cpu(path)]
)
def test_loaders_reject_corrupt_weights(tmp_path, load):
    intact_path = Path(__file__).parents[2] / "stored" / "fork.pt"
    weights = load(str(intact_path))["model"]["decoder.embed_tokens.weight"].numpy().tobytes()
    (tmp_path / "c.pt").write_bytes(intact_path.read_bytes().replace(weights, bytes(len(weights))))
    with pytest.raises(InputError, match=r"c\.pt is corrupt: a checksum does not match"):
        load(str(tmp_path / "c.pt"))


def test_load_checkpoint_rejects_other_file_types(tmp_path):
    (tmp_path / "page.pt").write_text("<html>Not found</html>")
    with zipfile.ZipFile(tmp_path / "archive.pt", "w") as archive:
        archive.writestr("a.txt", "text")
    torch.save({"w": torch.ones(1)}, tmp_path / "weights.pt")
    (tmp_path / "directory").mkdir()
    expected_messages = {
        "page.pt": "not a checkpoint",
        "archive.pt": "not a checkpoint",
        "weights.pt": "not a fairseq checkpoint",
        "directory": "Is a directory",
        "missing.pt": "No such file",
    }
    for name, message in expected_messages.items():
        with pytest.raises(InputError, match=f"{name}.*{message}"):
            load_checkpoint(tmp_path / name)


def test_load_checkpoint_rejects_code_when_environment_forces_unsafe_loading(tmp_path, monkeypatch):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(InputError, match=r"mkdir\) that could run code"):
        load_checkpoint(save_test_checkpoint(tmp_path / "c.pt", payload=DirectoryCreator()))
    assert not (tmp_path / "executed").exists()


def test_load_checkpoint_reads_real_checkpoint(real_data):
    weights = load_checkpoint(real_data / "model" / "checkpoint.pt")["model"]
    assert weights["encoder.embed_tokens.weight"].size(1) == 256
