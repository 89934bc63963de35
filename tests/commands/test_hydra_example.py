"""The Hydra example's warm start, and config errors that are specific to Hydra."""

import torch

from tests.commands.test_hydra import TINY_OVERRIDES, run_hydra_train
from tests.support.checkpoints import load_last_checkpoint


def test_hydra_example_copies_baseline_embeddings_given_token_table_from(commands, joined_data, tmp_path):
    baseline, rrm = tmp_path / "baseline", tmp_path / "rrm"
    run_hydra_train(
        commands, joined_data, TINY_OVERRIDES, f"criterion.rrm_alpha=0 'checkpoint.save_dir={baseline}'"
    )
    warm_start = f"'model.token_table_from={baseline / 'checkpoint_last.pt'}' optimization.lr=[1e-7]"
    run_hydra_train(
        commands, joined_data, TINY_OVERRIDES, warm_start, f"common.seed=2 'checkpoint.save_dir={rrm}'"
    )
    expected, actual = (
        load_last_checkpoint(path)["model"]["decoder.embed_tokens.weight"] for path in (baseline, rrm)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def test_hydra_rejects_upstream_trainer_flag_in_model_section(commands, joined_data):
    result = run_hydra_train(commands, joined_data, TINY_OVERRIDES, "+model.min_lr=0.1", check=False)
    result.assert_fails_with("model.min_lr", "optimization.stop_min_lr")


def test_transfertransfo_rejects_stock_criterion_under_hydra(commands, persona_data):
    overrides = (
        "+task._name=divgen_dialogue +model._name=transfertransfo dataset.batch_size=2 common.cpu=true"
    )
    result = commands.run("hydra-train", overrides, f"'+task.data={persona_data('gpt2')}'", check=False)
    result.assert_fails_with("has no next-utterance loss")
