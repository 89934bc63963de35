import math
import shutil
from pathlib import Path

import pytest

from tests.support import pretrained
from tests.support.divgen import run_divgen, run_divgen_json

MODEL = "--task divgen_dialogue --arch transfertransfo --criterion rrm_cross_entropy"


def test_transfertransfo_checkpoint_works_without_pretrained_model_and_data(commands, tmp_path):
    data = pretrained.prepare_personachat_data(tmp_path, "gpt2")
    trained = commands.train(data, tmp_path, MODEL, "--rrm-source divide --batch-size 8 --max-update 3")
    (valid,) = trained.get_records("valid")
    assert {"valid_hits_at_1", "valid_rrm_loss", "valid_shortened"} <= set(valid)
    shutil.rmtree(tmp_path / "model")

    checkpoint = tmp_path / "checkpoint_last.pt"
    search_flags = (
        "--task divgen_dialogue --beam 2 --max-len-b 70 --min-len 60 --repeat-control 1"  # beyond n_positions
    )
    responses = commands.generate(data, checkpoint, search_flags, "--gen-subset valid").get_column("H")
    assert len(responses) == 12
    scores = run_divgen_json("perplexity", data, "--path", checkpoint, "--cpu")
    assert scores["chain-perplexity"]["score"] == pytest.approx(float(valid["valid_ppl"]), rel=1e-3)
    assert scores["hits@1"]["score"] == pytest.approx(float(valid["valid_hits_at_1"]), abs=0.01)

    shutil.rmtree(data)
    lines = "your persona: i like cats\nwhat do you like ?\n\nyour persona: i'm a nurse\nwhat do you like ?\n"
    chat = commands.run(
        "interactive", ". --path", checkpoint, "--cpu --task divgen_dialogue --max-len-b 5", stdin=lines
    )
    first, second = chat.get_column("P")
    assert first != second


def test_distilgpt2_loss_falls_on_real_dialogues(commands, real_data, tmp_path, monkeypatch):
    from huggingface_hub import constants, snapshot_download

    # A timeout of more than 24 days, which the environment may set, overflows the HTTP client's poll call.
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", min(constants.HF_HUB_ETAG_TIMEOUT, 300))
    try:
        model = snapshot_download(
            "distilbert/distilgpt2",
            allow_patterns=["*.json", "merges.txt", "model.safetensors"],
            ignore_patterns="*/*",
            etag_timeout=constants.HF_HUB_ETAG_TIMEOUT,
        )
    except OSError:
        pytest.skip("needs distilbert/distilgpt2 from the Hugging Face hub")
    lines = (
        (real_data / "personachat" / "valid_self_original_no_cands.txt").read_text().splitlines(keepends=True)
    )
    (tmp_path / "turns.txt").write_text("".join(lines[:6]))
    files = (tmp_path / "turns.txt", "--valid-size 0 --test-size 0 --distractors 0")
    run_divgen("prepare personachat", *files, "--pretrained", Path(model), "--out", tmp_path / "data")
    flags = "--criterion itf_cross_entropy --itf-lambda 0 --optimizer fused_adam --lr 1e-4 --distractors 0"
    trained = commands.train(
        tmp_path / "data", tmp_path, MODEL, flags, "--dropout 0 --no-save --disable-validation"
    )
    first, second = (float(record["nll_loss"]) for record in trained.get_records("train_inner"))
    assert second < first < math.log2(500)  # where random weights would give a perplexity of 50,000
