"""fairseq works after installation, without the plugin and without side effects on other libraries."""

import re
import subprocess
import sys
from importlib.metadata import distribution

import pytest

from tests.support.commands import PLUGIN, TINY_TRANSFORMER

FAIRSEQ_COMMANDS = [
    entry.name.removeprefix("fairseq-") for entry in distribution("fairseq-fixed").entry_points
]


def test_startup_imports_only_the_finder_in_other_programs():
    code = "import sys; old = set(sys.modules); import divgen_fairseq_compat; print(*set(sys.modules) - old)"
    module_names = subprocess.check_output([sys.executable, "-S", "-c", code], cwd=PLUGIN.parent, text=True)
    assert module_names.split() == ["divgen_fairseq_compat"]


def test_import_fairseq_leaves_other_libraries_unchanged(commands):
    code = """
import dataclasses, sys, torch
def list_attributes():
    return dict(vars(dataclasses)), hasattr(torch.jit, "script"), torch.load
before = list_attributes()
import fairseq.models.model_utils, fairseq.checkpoint_utils
assert list_attributes() == before
assert "divgen_fairseq" not in sys.modules
"""
    commands.python(code, fresh=True)


@pytest.mark.parametrize("command", FAIRSEQ_COMMANDS)
def test_fairseq_command_prints_help_without_plugin(commands, command):
    assert re.search("--help|--hydra-help", commands.run(command, "--help", plugin=False).stdout)


def test_fairseq_trains_resumes_and_decodes_without_plugin(commands, joined_data, tmp_path):
    flags = ("--arch transformer", TINY_TRANSFORMER)
    commands.train(joined_data, tmp_path, *flags, plugin=False)
    result = commands.train(joined_data, tmp_path, *flags, "--max-update 3", plugin=False)
    assert "hydra" not in result.stderr
    assert [record["num_updates"] for record in result.get_records("train_inner")] == ["3"]
    checkpoint = tmp_path / "checkpoint_last.pt"
    assert commands.generate(joined_data, checkpoint, plugin=False).get_column("H")
    validation_flags = ("--task translation --batch-size 8 --path", checkpoint)
    assert "ppl" in commands.run("validate", joined_data, *validation_flags, plugin=False).output
    interactive_result = commands.run(
        "interactive", joined_data, "--path", checkpoint, plugin=False, stdin="s1 s2\n"
    )
    assert len(interactive_result.get_column("H")) == 1


def test_fairseq_trains_and_evaluates_language_model_without_plugin(commands, toy_text, tmp_path):
    splits = ("--trainpref", toy_text / "train.tgt", "--validpref", toy_text / "valid.tgt")
    commands.run("preprocess", "--only-source --workers 2", *splits, "--destdir", tmp_path, plugin=False)
    model = "--arch transformer_lm --decoder-layers 1 --decoder-embed-dim 16 --decoder-ffn-embed-dim 16"
    task = "--task language_modeling --tokens-per-sample 16 --required-batch-size-multiple 1"
    commands.train(tmp_path, tmp_path, task, model, "--sample-break-mode eos --no-save", plugin=False)
    commands.train(tmp_path, tmp_path, task, model, plugin=False)
    evaluation_flags = ("--path", tmp_path / "checkpoint_last.pt", "--gen-subset valid --batch-size 8")
    assert "Perplexity" in commands.run("eval-lm", tmp_path, task, *evaluation_flags, plugin=False).output


@pytest.mark.parametrize("start_method", ["spawn", "forkserver"])
def test_fairseq_imports_in_worker_when_parent_has_not_imported_it(commands, start_method):
    code = f"""
import multiprocessing
code = "from fairseq import options; options.get_training_parser().parse_args(['--max-tokens', '7'])"
worker = multiprocessing.get_context({start_method!r}).Process(target=exec, args=(code,))
worker.start()
worker.join()
raise SystemExit(worker.exitcode)
"""
    commands.python(code, fresh=True)


def test_fairseq_data_workers_accept_unpicklable_dataset(commands):
    code = """
from fairseq.data import ListDataset, iterators
dataset = ListDataset([3, 4])
batches = iterators.EpochBatchIterator(dataset, lambda items: sum(items), [[0, 1]], num_workers=1)
print(*batches.next_epoch_itr())
"""
    assert commands.python(code).stdout.split() == ["7"]


def test_fairseq_pads_to_length_buckets_without_plugin(commands):
    code = """
import torch
from fairseq.data import Dictionary, LanguagePairDataset
lengths = [1, 2, 3, 4]
sentences = [torch.full((length,), 3) for length in lengths]
dataset = LanguagePairDataset(sentences, lengths, Dictionary(), num_buckets=2)
print(*dataset.bucketed_num_tokens)
"""
    assert commands.python(code).stdout.split() == ["2", "2", "4", "4"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "BLEU4 = 66.87"),
        ("--sacrebleu", "BLEU = 66.87"),
        ("--sacrebleu --ignore-case", "BLEU = 100.00"),
        ("--sentence-bleu", "0 BLEU4 = 75.21"),
    ],
)
def test_fairseq_score_prints_bleu(commands, tmp_path, flags, expected):
    reference = tmp_path / "reference.txt"
    reference.write_text("a b c d e\n")
    assert (
        expected in commands.run("score", "--ref", reference, flags, plugin=False, stdin="a b c d E\n").stdout
    )


def test_fairseq_hydra_train_prints_no_upgrade_warning(commands):
    result = commands.run("hydra-train", "task=translation", plugin=False, check=False, fresh=True)
    assert "Must specify batch size" in result.stderr
    assert "hydra.cc" not in result.stderr
