"""Resuming a run, and starting one from another's weights."""

import pytest

from tests.support.checkpoints import assert_same_weights, load_last_checkpoint
from tests.support.models import ITF, JOINT, RRM, RRM_TRANSFORMER, TRANSFORMER

RRM_HEAD_KEYS = ("rrm_head.weight", "rrm_head.bias")


@pytest.mark.parametrize("model", [RRM_TRANSFORMER, JOINT], ids=["transformer", "joint"])
def test_resume_matches_uninterrupted_run(commands, joined_data, tmp_path, model):
    """An epoch is four updates, so the run stops once within an epoch and once at its end."""
    flags = (model, RRM, "--itf-lambda 0.4 --optimizer fused_adam --dropout 0.2 --batch-size 64")
    commands.train(joined_data, tmp_path / "uninterrupted", *flags, "--max-update 10")
    for max_update in (6, 8, 10):
        last = commands.train(joined_data, tmp_path / "stopped", *flags, "--max-update", max_update)
    assert [record["num_updates"] for record in last.get_records("train_inner")] == ["9", "10"]
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "stopped")


@pytest.mark.parametrize("flags", [f"{TRANSFORMER} {ITF}", f"{RRM_TRANSFORMER} {RRM}"], ids=["itf", "rrm"])
def test_finetune_loads_fairseq_transformer(commands, joined_data, stock_checkpoint, tmp_path, flags):
    commands.train(
        joined_data, tmp_path, flags, "--lr 0 --stop-min-lr -1 --finetune-from-model", stock_checkpoint
    )
    assert_same_weights(tmp_path, stock_checkpoint.parent, ignored_keys=RRM_HEAD_KEYS)
    assert (RRM_HEAD_KEYS[0] in load_last_checkpoint(tmp_path)["model"]) == (RRM in flags)


def test_finetune_adds_and_removes_rrm_head_of_joint_model(commands, joined_data, tmp_path):
    commands.train(joined_data, tmp_path / "baseline", JOINT)
    for start, name, criterion in (("baseline", "rrm", RRM), ("rrm", "itf", ITF)):
        finetune_flags = (
            "--lr 0 --stop-min-lr -1 --finetune-from-model",
            tmp_path / start / "checkpoint_last.pt",
        )
        commands.train(joined_data, tmp_path / name, JOINT, criterion, *finetune_flags)
        assert (RRM_HEAD_KEYS[0] in load_last_checkpoint(tmp_path / name)["model"]) == (name == "rrm")
    assert_same_weights(tmp_path / "baseline", tmp_path / "itf")


def test_token_table_from_copies_only_embedding_and_is_optional_afterwards(commands, joined_data, tmp_path):
    first, zero_lr = tmp_path / "first" / "checkpoint_last.pt", "--lr 0 --stop-min-lr -1"
    commands.train(joined_data, first.parent, JOINT)
    commands.train(joined_data, tmp_path / "cold", JOINT, RRM, zero_lr)
    commands.train(joined_data, tmp_path / "warm", JOINT, RRM, zero_lr, "--token-table-from", first)
    embedding_key, *tied_keys = (
        "decoder.embed_tokens.weight",
        "encoder.embed_tokens.weight",
        "decoder.output_projection.weight",
    )
    assert_same_weights(tmp_path / "warm", tmp_path / "cold", ignored_keys=(embedding_key, *tied_keys))
    assert load_last_checkpoint(tmp_path / "warm")["model"][embedding_key].equal(
        load_last_checkpoint(first.parent)["model"][embedding_key]
    )

    for flags, message in (
        ("--decoder-embed-dim 8", "[40, 16]"),
        (f"--finetune-from-model {first}", "--finetune-from-model"),
    ):
        result = commands.train(joined_data, tmp_path, JOINT, flags, "--token-table-from", first, check=False)
        result.assert_fails_with("--token-table-from", message)
    first.unlink()
    assert commands.generate(joined_data, tmp_path / "warm" / "checkpoint_last.pt").get_column("H")


def test_finetune_lowers_loss_of_real_model(commands, real_data, tmp_path):
    import sentencepiece

    model = real_data / "model"
    subwords = sentencepiece.SentencePieceProcessor(model_file=str(model / "sentencepiece.model"))
    for language in ("de", "en"):
        lines = (real_data / "iwslt14" / f"valid.{language}").read_text(encoding="utf-8").splitlines()[:16]
        pieces = [" ".join(subwords.encode(line, out_type=str)) + "\n" for line in lines]
        (tmp_path / f"text.{language}").write_text("".join(pieces), encoding="utf-8")
    dictionaries = ("--srcdict", model / "dict.de.txt", "--tgtdict", model / "dict.en.txt")
    commands.run(
        "preprocess",
        "-s de -t en --trainpref text --validpref text --destdir bin",
        *dictionaries,
        cwd=tmp_path,
    )
    sizes = " ".join(
        f"--{side}-layers {layers} --{side}-embed-dim 256 --{side}-ffn-embed-dim 768 "
        f"--{side}-attention-heads 4 --{side}-normalize-before"
        for side, layers in (("encoder", 3), ("decoder", 2))
    )
    flags = f"{sizes} --share-all-embeddings --dropout 0 --lr 1e-4 --disable-validation --no-save"
    start = ("--finetune-from-model", model / "checkpoint.pt")
    result = commands.train(tmp_path / "bin", tmp_path, "--arch rrm_transformer", RRM, flags, *start)
    first, second = (float(record["nll_loss"]) for record in result.get_records("train_inner"))
    assert second < first < 5  # bits per token; an untrained model needs about 13
