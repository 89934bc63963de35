import math
import shutil

import pytest

from tests.support import toy_corpus
from tests.support.checkpoints import assert_same_weights, load_last_checkpoint
from tests.support.models import (
    ITF,
    JOINT,
    LSTM,
    RRM,
    RRM_TRANSFORMER,
    SGD,
    STOCK_CRITERION,
    TRANSFORMER,
)

RRM_HEAD_KEYS = ("rrm_head.weight", "rrm_head.bias")


def get_logged_values(result, name):
    return [float(record[name]) for record in result.get_records("train_inner")]


@pytest.mark.parametrize("model", [TRANSFORMER, LSTM], ids=["transformer", "lstm"])
def test_itf_matches_fairseq_criterion_only_at_lambda_zero(commands, separate_data, tmp_path, model):
    criteria = {"fairseq": STOCK_CRITERION, "off": f"{ITF} --itf-lambda 0", "on": ITF}
    runs = {
        name: commands.train(separate_data, tmp_path / name, model, flags, SGD)
        for name, flags in criteria.items()
    }
    assert_same_weights(tmp_path / "fairseq", tmp_path / "off", 1e-5)
    assert get_logged_values(runs["off"], "loss") == pytest.approx(
        get_logged_values(runs["fairseq"], "loss"), abs=0.002
    )

    with pytest.raises(AssertionError, match="not close"):
        assert_same_weights(tmp_path / "fairseq", tmp_path / "on", 1e-4)
    # Before the first update the models are equal, and the logged likelihood is never weighted.
    assert get_logged_values(runs["on"], "nll_loss")[0] == pytest.approx(
        get_logged_values(runs["fairseq"], "nll_loss")[0], abs=0.002
    )


@pytest.mark.parametrize(
    ("fairseq_model", "plugin_model"),
    [(TRANSFORMER, RRM_TRANSFORMER), (JOINT, JOINT)],
    ids=["transformer", "joint"],
)
def test_rrm_matches_fairseq_criterion_only_at_alpha_zero(
    commands, joined_data, tmp_path, fairseq_model, plugin_model
):
    commands.train(joined_data, tmp_path / "fairseq", fairseq_model, STOCK_CRITERION, SGD)
    disabled_run = commands.train(joined_data, tmp_path / "off", plugin_model, RRM, "--rrm-alpha 0", SGD)
    enabled_run = commands.train(joined_data, tmp_path / "on", plugin_model, RRM, SGD)
    assert_same_weights(tmp_path / "fairseq", tmp_path / "off", 1e-5, ignored_keys=RRM_HEAD_KEYS)
    assert not set(RRM_HEAD_KEYS) & set(load_last_checkpoint(tmp_path / "fairseq")["model"])

    with pytest.raises(AssertionError, match="not close"):
        assert_same_weights(tmp_path / "fairseq", tmp_path / "on", 1e-4, ignored_keys=RRM_HEAD_KEYS)
    # fairseq logs the loss in bits per token; the RRM term is logged separately, as a mean over sentences.
    term, sentence_count, token_count = (
        get_logged_values(enabled_run, name)[0] for name in ("rrm_loss", "bsz", "wpb")
    )
    loss_increase = get_logged_values(enabled_run, "loss")[0] - get_logged_values(disabled_run, "loss")[0]
    assert loss_increase == pytest.approx(0.3 * term * sentence_count / token_count / math.log(2), abs=0.002)


def test_rrm_euclidean_trains_with_itf_and_separate_dictionaries(commands, separate_data, tmp_path):
    flags = "--rrm-distance euclidean --rrm-alpha 1 --itf-lambda 0.4 --batch-size 256 --max-update 6"
    terms = get_logged_values(
        commands.train(separate_data, tmp_path, RRM_TRANSFORMER, RRM, flags), "rrm_loss"
    )
    assert terms[-1] < terms[0]
    weights = load_last_checkpoint(tmp_path)["model"]
    sizes = [
        len(weights[f"{name}.weight"])
        for name in ("rrm_head", "encoder.embed_tokens", "decoder.embed_tokens")
    ]
    assert sizes == [24, 24, 16]
    assert len(commands.generate(separate_data, tmp_path / "checkpoint_last.pt").get_column("H")) == 13


@pytest.mark.parametrize("model", [RRM_TRANSFORMER, JOINT], ids=["transformer", "joint"])
def test_rrm_is_finite_on_empty_lines(commands, empty_lines_data, tmp_path, model):
    result = commands.train(empty_lines_data, tmp_path, model, RRM, "--itf-lambda 0.4 --disable-validation")
    values = [value for name in ("loss", "rrm_loss", "gnorm") for value in get_logged_values(result, name)]
    assert len(values) == 6
    assert all(map(math.isfinite, values))


@pytest.fixture(scope="module")
def empty_lines_data(commands, tmp_path_factory):
    directory = tmp_path_factory.mktemp("empty_lines")
    (directory / "text.src").write_text("\n\na b\n")
    (directory / "text.tgt").write_text("\nc\n\n")
    commands.run(
        "preprocess",
        "-s src -t tgt --joined-dictionary --trainpref text --validpref text --destdir bin",
        cwd=directory,
    )
    return directory / "bin"


def test_itf_counts_all_language_pairs_of_multilingual_task(commands, joined_data, toy_text, tmp_path):
    task = "--task translation_multi_simple_epoch --lang-pairs src-tgt,tgt-src --decoder-langtok"
    commands.train(joined_data, tmp_path, TRANSFORMER, ITF, task, "--sampling-method temperature")
    lines = [
        line for side in ("src", "tgt") for line in (toy_text / f"train.{side}").read_text().splitlines()
    ]
    token_count = sum(len(line.split()) + 2 for line in lines)  # with a language token and an end of sentence
    assert load_last_checkpoint(tmp_path)["task_state"]["itf_target_counts"].sum() == token_count


def test_rrm_transformer_matches_fairseq_under_alignment_loss(commands, toy_text, tmp_path):
    text = shutil.copytree(toy_text, tmp_path / "text")
    for split, size in toy_corpus.SIZES.items():
        (text / f"{split}.align").write_text("0-0 1-1\n" * size)
    data = toy_corpus.binarize_corpus(commands, text, tmp_path / "bin", "--align-suffix align")
    flags = f"--criterion label_smoothed_cross_entropy_with_alignment --load-alignments {SGD}"
    commands.train(data, tmp_path / "fairseq", TRANSFORMER, flags)
    assert (
        min(
            get_logged_values(
                commands.train(data, tmp_path / "plugin", RRM_TRANSFORMER, flags), "alignment_loss"
            )
        )
        > 0
    )
    assert_same_weights(tmp_path / "fairseq", tmp_path / "plugin", 1e-5)
