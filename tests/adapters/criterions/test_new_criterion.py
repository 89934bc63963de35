"""The example of a new loss in CONTRIBUTING.md works as one new file."""

import runpy
import shutil
from functools import partial
from unittest import mock

import torch

from divgen_fairseq.adapters.checkpoints.io import load_checkpoint
from divgen_fairseq.losses import cross_entropy
from tests.support.commands import PLUGIN
from tests.support.contributing import read_example
from tests.support.equations import PAD, assert_same_gradients, compute_token_losses, sample_tokens
from tests.support.losses import patch_chunk_size, sample_parameter
from tests.support.models import RRM_TRANSFORMER

EXAMPLE = read_example("A loss on logits")


def test_example_loss_matches_autograd(tmp_path):
    path = tmp_path / "confidence.py"
    path.write_text(EXAMPLE, encoding="utf-8")
    with mock.patch("fairseq.criterions.register_criterion"):  # keep the example out of the global registry
        penalty = partial(runpy.run_path(str(path))["compute_confidence_penalty"], beta=0.7)
    torch.manual_seed(0)
    target, class_weights = sample_tokens([9, 30, 17], 11), torch.rand(11) + 0.1
    inputs = [sample_parameter(3, 30, 5), sample_parameter(11, 5), sample_parameter(11)]
    options = {"label_smoothing": 0.1, "class_weights": class_weights, "extra_losses": [penalty]}
    with patch_chunk_size(20, 11):
        actual = cross_entropy(*inputs, target, pad=PAD, **options)
    logits = torch.nn.functional.linear(*inputs).double()
    entropy = torch.distributions.Categorical(logits=logits).entropy() * (target != PAD)
    expected = class_weights[target] * (compute_token_losses(logits, target, 0.1)[0] - 0.7 * entropy)
    assert_same_gradients(actual.loss, expected.sum(), inputs)


def test_example_criterion_trains_and_exports_when_added_as_one_file(commands, joined_data, tmp_path):
    plugin_copy = shutil.copytree(PLUGIN, tmp_path / PLUGIN.name)
    (plugin_copy / "adapters" / "criterions" / "confidence.py").write_text(EXAMPLE, encoding="utf-8")
    environment = {"PYTHONPATH": str(tmp_path)}
    flags = (RRM_TRANSFORMER, "--criterion confidence_cross_entropy --confidence-beta 0.5 --max-update 8")
    result = commands.train(
        joined_data, tmp_path, *flags, "--user-dir", plugin_copy, plugin=False, env=environment
    )
    records = result.get_records("train_inner")
    assert all(float(record["loss"]) < float(record["nll_loss"]) for record in records)
    assert float(records[-1]["nll_loss"]) < float(records[0]["nll_loss"])

    export_path = tmp_path / "export.pt"
    code = "import runpy; runpy.run_module('divgen_fairseq', run_name='__main__')"
    commands.python(code, "export", tmp_path / "checkpoint_last.pt", "--out", export_path, env=environment)
    config = load_checkpoint(export_path)["cfg"]
    assert config["criterion"]["_name"] == "label_smoothed_cross_entropy"
    assert "confidence_beta" not in {*config["criterion"], *config["model"]}
