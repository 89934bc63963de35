"""Stored datasets, models and results still give their recorded outputs."""

import json
import shutil
from pathlib import Path

import pytest

from divgen_fairseq.datasets.layout import load_subwords
from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.text import read_lines
from divgen_fairseq.report.mean_scores import read_mean_scores
from tests.support import stored_outputs
from tests.support.checkpoints import save_modified_checkpoint
from tests.support.divgen import run_divgen, run_divgen_json

STORED = Path(__file__).parents[1] / "stored"
DATASET_NAMES = sorted(path.parent.name for path in STORED.glob("*/expected.json"))


@pytest.mark.parametrize("name", DATASET_NAMES)
def test_stored_dataset_and_model_give_recorded_output(name):
    expected = json.loads((STORED / name / "expected.json").read_text(encoding="utf-8"))
    stored_outputs.assert_contains_expected(stored_outputs.compute_stored_outputs(STORED / name), expected)


@pytest.mark.parametrize("name", ["sentencepiece", "bpe"])
def test_stored_vocabulary_binarizes_text_to_same_bytes(tmp_path, name):
    directory = STORED / name
    run_divgen(
        "prepare parallel",
        directory / "text",
        "--src de --tgt en --vocabulary-from",
        directory,
        "--out",
        tmp_path,
    )
    for file in ("valid.de-en.de.bin", "valid.de-en.en.bin", "valid.de-en.en.idx"):
        assert (tmp_path / file).read_bytes() == (directory / file).read_bytes()


def test_bpe_codes_give_same_subwords_with_bom_and_crlf(tmp_path):
    directory = shutil.copytree(STORED / "bpe", tmp_path / "bpe")
    codes = directory / "bpe.codes"
    codes.write_text(codes.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    lines = read_lines(directory / "text" / "valid.en")
    assert list(map(" ".join, load_subwords(directory).encode(lines))) == read_lines(
        directory / "subwords/valid.en"
    )


@pytest.mark.parametrize("name", ["bpe", "gpt2"])
def test_stored_dataset_fails_to_load_when_format_is_newer(tmp_path, name):
    directory = shutil.copytree(STORED / name, tmp_path / name)
    manifest = directory / "divgen.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(InputError, match=r"has format 2, .* Upgrade"):
        stored_outputs.compute_stored_outputs(directory)


def test_export_rejects_averaged_checkpoint_when_format_is_newer(tmp_path):
    def increment_version(state):
        state["divgen_average"]["format_version"] += 1

    checkpoint = save_modified_checkpoint(
        STORED / "sentencepiece" / "checkpoint.pt", tmp_path / "later.pt", increment_version
    )
    run_divgen("export", checkpoint, "--out", tmp_path / "out.pt", check=False).assert_fails_with(
        checkpoint, "format 2"
    )


def test_stored_results_keep_keys_and_values(monkeypatch):
    monkeypatch.chdir(STORED / "results")
    metrics = "--ref ref.txt --metrics repeat dist-2 length"
    for name, command in (("score", "score a.txt"), ("compare", "compare a=a.txt b=b.txt")):
        stored_outputs.assert_contains_expected(
            run_divgen_json(command, metrics), json.loads(Path(f"{name}.json").read_text())
        )
    # Recipes read the results of earlier runs in this way.
    assert read_mean_scores(Path("compare.json").read_text())["a"]["length"] == 4.5
