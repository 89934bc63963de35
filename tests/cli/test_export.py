import shutil
from dataclasses import fields
from types import SimpleNamespace

import pytest
import torch

from divgen_fairseq.adapters.generation.config import DialogueDecodingConfig
from tests.support import models
from tests.support.commands import PLUGIN
from tests.support.dialogues import prepare_toy_dialogues
from tests.support.divgen import run_divgen

PLUGIN_FLAGS = "--task divgen_translation --optimizer fused_adam --repeat-control 1 --max-update 48 --lr 0.03"
CTRANSLATE2_SCRIPT = """
import sys
from ctranslate2 import Translator
from ctranslate2.converters import FairseqConverter

checkpoint, data, text = sys.argv[1:]
translator = Translator(FairseqConverter(checkpoint, data).convert("converted"))
sources = [line.split() for line in open(text)]
for result in translator.translate_batch(sources, beam_size=1, max_decoding_length=12):
    print(*result.hypotheses[0])
assert "divgen_fairseq" not in sys.modules
"""
PRE_NORM = "--encoder-normalize-before --decoder-normalize-before"
FAIRSEQ_GENERATE_FLAGS = "--beam 1 --required-batch-size-multiple 1"


@pytest.fixture(scope="module")
def rrm_export(commands, joined_data, tmp_path_factory):
    """An RRM checkpoint, its export, and its greedy translations."""
    directory = tmp_path_factory.mktemp("export")
    model_flags = models.RRM_TRANSFORMER.replace("rrm_transformer", "rrm_transformer_iwslt_de_en")
    commands.train(
        joined_data, directory, model_flags, models.RRM, PLUGIN_FLAGS, PRE_NORM, "--disable-validation"
    )
    run_divgen("export", directory / "checkpoint_last.pt", "--out", directory / "exported.pt")
    translations = commands.generate(joined_data, directory / "checkpoint_last.pt", "--beam 1").get_column(
        "H"
    )
    assert len(set(translations)) > 3
    return SimpleNamespace(
        checkpoint=directory / "checkpoint_last.pt",
        exported_checkpoint=directory / "exported.pt",
        translations=translations,
    )


def test_export_translates_identically_without_plugin(commands, joined_data, rrm_export):
    exported_path, translations = rrm_export.exported_checkpoint, rrm_export.translations
    assert (
        commands.generate(joined_data, exported_path, FAIRSEQ_GENERATE_FLAGS, plugin=False).get_column("H")
        == translations
    )


def test_export_translates_identically_in_ctranslate2(commands, joined_data, toy_text, rrm_export):
    pytest.importorskip("ctranslate2")
    exported_path, translations = rrm_export.exported_checkpoint, rrm_export.translations
    assert (
        commands.python(
            CTRANSLATE2_SCRIPT, exported_path, joined_data, toy_text / "test.src"
        ).stdout.splitlines()
        == translations
    )


def assert_no_plugin_names(path):
    checkpoint = torch.load(path, weights_only=True)
    text = repr([checkpoint["cfg"], vars(checkpoint["cfg"]["model"]), list(checkpoint["model"])])
    for name in ("rrm_", "itf_", "fused_adam", "divgen_", "repeat_control", "compute_dtype", "history_turns"):
        assert name not in text
    decoding_options = {field.name for field in fields(DialogueDecodingConfig)} - {"_name"}
    assert not decoding_options & {*checkpoint["cfg"]["task"], *checkpoint["cfg"]["model"]}


def test_export_removes_plugin_names(rrm_export):
    assert_no_plugin_names(rrm_export.exported_checkpoint)


def test_export_of_dialogue_model_scores_identically_without_plugin(commands, tmp_path):
    data, task, exported_path = (
        prepare_toy_dialogues(tmp_path),
        "--task divgen_dialogue",
        tmp_path / "exported.pt",
    )
    commands.train(data, tmp_path, task, models.RRM_TRANSFORMER, models.RRM, PRE_NORM, "--disable-validation")
    run_divgen("export", tmp_path / "checkpoint_last.pt", "--out", exported_path)
    assert_no_plugin_names(exported_path)
    for side in ("context", "response"):
        shutil.copy(data / "dict.txt", data / f"dict.{side}.txt")
    translation_flags = (
        f"-s context -t response --bpe sentencepiece --sentencepiece-model {data}/sentencepiece.model"
    )
    actual, expected = (
        commands.run(
            *("interactive", data, "--cpu --max-len-b 6 --path", path, FAIRSEQ_GENERATE_FLAGS, flags),
            stdin="my pet is red\n",
            plugin=flags == task,
        ).get_column("P")
        for path, flags in ((exported_path, translation_flags), (tmp_path / "checkpoint_last.pt", task))
    )
    assert actual == expected != []


def test_export_supports_finetuning(commands, joined_data, rrm_export, tmp_path):
    flags = models.RRM_TRANSFORMER, models.RRM, PRE_NORM
    scratch_loss, finetuned_loss = (
        float(
            commands.train(joined_data, tmp_path / name, *flags, *initialization_flags).get_records(
                "train_inner"
            )[0]["nll_loss"]
        )
        for name, initialization_flags in (
            ("fresh", ()),
            ("tuned", ("--finetune-from-model", rrm_export.exported_checkpoint)),
        )
    )
    assert finetuned_loss < scratch_loss - 1


def test_export_supports_fairseq_model_trained_with_itf(commands, joined_data, tmp_path):
    commands.train(joined_data, tmp_path, models.LSTM, models.ITF)
    run_divgen("export", tmp_path / "checkpoint_last.pt", "--out", tmp_path / "exported.pt")
    result = commands.generate(joined_data, tmp_path / "exported.pt", FAIRSEQ_GENERATE_FLAGS, plugin=False)
    assert result.get_column("P") == commands.generate(
        joined_data, tmp_path / "checkpoint_last.pt", "--beam 1"
    ).get_column("P")


def test_export_rejects_joint_attention(commands, joined_data, tmp_path):
    commands.train(joined_data, tmp_path, models.JOINT, models.ITF)
    result = run_divgen(
        "export", tmp_path / "checkpoint_last.pt", "--out", tmp_path / "exported.pt", check=False
    )
    result.assert_fails_with("local_joint_attention_iwslt_de_en", "cross-attention")
    assert not (tmp_path / "exported.pt").exists()


def test_export_rejects_input_as_output(rrm_export):
    original_bytes = rrm_export.checkpoint.read_bytes()
    run_divgen(
        "export", rrm_export.checkpoint, "--out", rrm_export.checkpoint, check=False
    ).assert_fails_with("--out")
    assert rrm_export.checkpoint.read_bytes() == original_bytes


@pytest.mark.parametrize("stored_name", ["fork.pt", "sentencepiece/checkpoint.pt", "results/a.txt"])
def test_export_replaces_other_file_only_with_overwrite(tmp_path, stored_name):
    stored_directory, output_path = PLUGIN.parent / "tests/stored", tmp_path / "output"
    shutil.copy(stored_directory / stored_name, output_path)
    arguments = ("export", stored_directory / "rrm_transformer.pt", "--out", output_path)
    run_divgen(*arguments, check=False).assert_fails_with(output_path, "--overwrite")
    assert output_path.read_bytes() == (stored_directory / stored_name).read_bytes()
    run_divgen(*arguments, "--overwrite")
    assert_no_plugin_names(output_path)


def test_export_replaces_stored_export_without_overwrite(tmp_path):
    stored_directory, output_path = PLUGIN.parent / "tests/stored", tmp_path / "exported.pt"
    shutil.copy(stored_directory / "bpe/checkpoint.pt", output_path)
    for path in (output_path, tmp_path / "expected.pt", output_path):
        run_divgen("export", stored_directory / "rrm_transformer.pt", "--out", path)
    torch.testing.assert_close(*(torch.load(path)["model"] for path in tmp_path.iterdir()), equal_nan=True)
