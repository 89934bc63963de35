"""tests/commands also decodes and resumes the checkpoints in tests/stored."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from fairseq import checkpoint_utils
from fairseq.data import Dictionary
from fairseq.modules import SinusoidalPositionalEmbedding

from divgen_fairseq.adapters.checkpoints.io import load_checkpoint
from divgen_fairseq.adapters.checkpoints.legacy import WINDOW_VERSION_KEY, drop_legacy_parameters
from divgen_fairseq.errors import InputError
from tests.support.checkpoints import load_last_checkpoint, save_modified_checkpoint
from tests.support.models import JOINT
from tests.support.upstream_checkpoints import build_joint_weights, save_upstream_checkpoint

STORED_DIRECTORY = Path(__file__).parents[2] / "stored"
VOCABULARY_SIZE = 40
SOURCE, TARGET = torch.arange(4, 13), torch.tensor([2, 9, 20, 7, 31, 5])
# For each window size, the offsets j - i of the source tokens j that source token i attends to.
UPSTREAM_OFFSETS = {2: (-1, 0), 3: (-1, 0, 1), 4: (-2, -1, 0, 1), 5: (-2, -1, 0, 1, 2)}
SYMMETRIC_OFFSETS = {2: (0,), 4: (-1, 0, 1)}


def compute_reference_logits(weights, source, target, windows, source_offsets=UPSTREAM_OFFSETS):
    """Return [target length, vocabulary] logits from torch's Transformer layer and upstream's `weights`."""
    embedding, source_length = weights["decoder.embed_tokens.weight"], len(source)
    positions = SinusoidalPositionalEmbedding.get_embedding(64, 16)[2:]
    states = torch.cat(
        [
            4 * (embedding[tokens] + weights[f"{side}.embed_language"]) + positions[: len(tokens)]
            for side, tokens in (("encoder", source), ("decoder", target))
        ]
    )
    names = {"linear1": "fc1", "linear2": "fc2", "norm1": "self_attn_layer_norm", "norm2": "final_layer_norm"}
    for index, window in enumerate(windows):
        layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0)
        for name, parameter in layer.named_parameters():
            module, _, suffix = name.partition(".")
            parameter.data = weights[f"decoder.layers.{index}.{names.get(module, module)}.{suffix}"]
        mask = torch.full((len(states), len(states)), -math.inf)
        for i in range(len(states)):
            for j in range(len(states)):
                if i < source_length:
                    is_visible = j < source_length and j - i in source_offsets[window]
                else:
                    is_visible = j < source_length or i - window < j <= i
                mask[i, j] = 0 if is_visible else -math.inf
        states = layer(states, mask)
    return F.linear(states[source_length:], embedding)


def save_joint_checkpoint(directory, weights, windows=(3, 5), **args):
    args = {"arch": "local_joint_attention_iwslt_de_en", "kernel_size_list": list(windows), **args}
    return save_upstream_checkpoint(directory / "upstream.pt", weights, decoder_layers=len(windows), **args)


def load_model(path, data):
    (model,), _, _ = checkpoint_utils.load_model_ensemble_and_task([str(path)], {"data": str(data)})
    return model.eval()


def compute_logits(model):
    return model(SOURCE[None], torch.tensor([len(SOURCE)]), TARGET[None])[0][0]


@pytest.mark.parametrize(
    ("windows", "args"),
    [
        ((3, 5, 3), {}),
        ((4, 2, 4), {}),
        ((3, 5), {"arch": "local_joint_attention_wmt_en_de_big", "lr_scheduler": "cosine", "max_lr": 0.009}),
        ((3, 5), {"criterion": "unregistered_criterion"}),
    ],
)
def test_migration_matches_reference_logits_for_upstream_joint(joined_data, tmp_path, windows, args):
    weights = build_joint_weights(VOCABULARY_SIZE, len(windows))
    model = load_model(save_joint_checkpoint(tmp_path, weights, windows, **args), joined_data)
    expected = compute_reference_logits(weights, SOURCE, TARGET, windows)
    torch.testing.assert_close(compute_logits(model), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("task", ["translation", "divgen_translation"])
def test_generate_prints_reference_scores_for_upstream_rrm(commands, joined_data, tmp_path, task):
    weights = build_joint_weights(VOCABULARY_SIZE, 2) | {"decoder.generator_q": torch.randn(40, 16)}
    path = save_joint_checkpoint(tmp_path, weights, (4, 3), RRM=True, RRM_scale=0.3)
    flags = "--batch-size 32 --beam 5 --remove-bpe --lenpen 1.7 --gen-subset test"
    result = commands.generate(joined_data, path, flags, "--task", task)
    dictionary = Dictionary.load(str(next(joined_data.glob("dict.*.txt"))))
    assert len(result.get_column("H")) == 13
    for source, hypothesis, scores in zip(*map(result.get_column, "SHP"), strict=True):
        source, target = (
            dictionary.encode_line(line, add_if_not_exist=False).long() for line in (source, hypothesis)
        )
        logits = compute_reference_logits(weights, source, target.roll(1), (4, 3))
        expected = -F.cross_entropy(logits, target, reduction="none") / math.log(2)
        assert list(map(float, scores.split())) == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("is_trained", [True, False])
def test_migration_keeps_rrm_head_only_if_trained(joined_data, tmp_path, is_trained):
    weights = build_joint_weights(VOCABULARY_SIZE, 2) | {"decoder.generator_q": torch.randn(40, 16)}
    model = load_model(save_joint_checkpoint(tmp_path, weights, RRM=is_trained, RRM_scale=0.3), joined_data)
    assert model.rrm_head_is_trained == is_trained
    if is_trained:
        assert torch.equal(model.rrm_head(torch.eye(16)), weights["decoder.generator_q"].T)
    else:
        assert model.rrm_head is None


def test_migration_matches_fairseq_logits_for_upstream_transformer(joined_data, stock_checkpoint, tmp_path):
    fairseq_model = load_model(stock_checkpoint, joined_data)
    weights = dict(fairseq_model.state_dict()) | {"decoder.generator_q": torch.randn(40, 16)}
    weights["decoder.embed_out"] = weights.pop("decoder.output_projection.weight")
    for prefix in [name.removesuffix("q_proj.bias") for name in weights if name.endswith("q_proj.bias")]:
        for kind in ("weight", "bias"):
            weights[f"{prefix}in_proj_{kind}"] = torch.cat(
                [weights.pop(f"{prefix}{part}_proj.{kind}") for part in "qkv"]
            )
    path = save_upstream_checkpoint(
        tmp_path / "upstream.pt",
        weights,
        **{"arch": "transformer_iwslt_de_en", "RRM": True, "RRM_scale": 0.01},
        **{
            "encoder_layers": 1,
            "decoder_layers": 1,
            "encoder_ffn_embed_dim": 32,
            "encoder_attention_heads": 2,
        },
        **{"share_all_embeddings": False, "share_decoder_input_output_embed": False},
    )
    model = load_model(path, joined_data)
    torch.testing.assert_close(compute_logits(model), compute_logits(fairseq_model), rtol=0, atol=1e-4)
    assert torch.equal(model.rrm_head.weight, weights["decoder.generator_q"])


@pytest.mark.parametrize(
    ("changed_weights", "args", "message"),
    [
        ({"encoder.embed_tokens.weight": torch.zeros(40, 16)}, {}, "without --share-all-embeddings"),
        ({}, {"decoder_normalize_before": True}, "with --decoder-normalize-before"),
    ],
)
def test_migration_rejects_unsupported_variant(joined_data, tmp_path, changed_weights, args, message):
    path = save_joint_checkpoint(tmp_path, build_joint_weights(VOCABULARY_SIZE, 2) | changed_weights, **args)
    with pytest.raises(InputError, match=f"upstream.pt was trained {message}"):
        load_model(path, joined_data)


def test_train_finetunes_but_does_not_resume_from_upstream(commands, joined_data, tmp_path):
    weights = build_joint_weights(VOCABULARY_SIZE, 2)
    path = save_joint_checkpoint(tmp_path, weights)
    result = commands.train(joined_data, tmp_path, JOINT, "--restore-file", path, check=False)
    result.assert_fails_with(path, "--finetune-from-model")
    commands.train(joined_data, tmp_path, JOINT, "--finetune-from-model", path, "--lr 1e-9")
    expected = compute_reference_logits(weights, SOURCE, TARGET, (3, 5))
    actual = compute_logits(load_model(tmp_path / "checkpoint_last.pt", joined_data))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_migration_keeps_symmetric_windows_for_earlier_release(commands, joined_data, tmp_path):
    weights, flags = build_joint_weights(VOCABULARY_SIZE, 2), f"{JOINT} --kernel-size-list 4,2 --lr 1e-9"
    upstream_path = save_joint_checkpoint(tmp_path, weights, (4, 2))
    commands.train(joined_data, tmp_path / "current", flags, "--finetune-from-model", upstream_path)
    current_path = tmp_path / "current" / "checkpoint_last.pt"
    earlier_path = save_modified_checkpoint(
        current_path,
        tmp_path / "earlier" / "checkpoint.pt",
        lambda state: state["model"].pop(WINDOW_VERSION_KEY),
    )
    commands.train(joined_data, tmp_path / "resumed", flags, "--restore-file", earlier_path, "--max-update 3")
    assert load_last_checkpoint(tmp_path / "resumed")["optimizer_history"][-1]["num_updates"] == 3
    for path, offsets in (
        (current_path, UPSTREAM_OFFSETS),
        (earlier_path, SYMMETRIC_OFFSETS),
        (tmp_path / "resumed" / "checkpoint_last.pt", SYMMETRIC_OFFSETS),
    ):
        expected = compute_reference_logits(weights, SOURCE, TARGET, (4, 2), offsets)
        torch.testing.assert_close(compute_logits(load_model(path, joined_data)), expected, rtol=0, atol=1e-4)


def get_parameter_names(checkpoint):
    return {name for name in checkpoint["model"] if not name.endswith("_float_tensor")}


def test_load_checkpoint_returns_same_parameters_for_both_fairseq_distributions():
    raw_checkpoint = torch.load(STORED_DIRECTORY / "makers.pt", weights_only=True)
    upstream_checkpoint, fixed_checkpoint = (
        load_checkpoint(STORED_DIRECTORY / "makers.pt"),
        load_checkpoint(STORED_DIRECTORY / "fork.pt"),
    )
    assert len(raw_checkpoint["model"]) - len(upstream_checkpoint["model"]) == 2 * 8
    assert get_parameter_names(upstream_checkpoint) == get_parameter_names(fixed_checkpoint)


def test_train_saves_no_legacy_parameters(stock_checkpoint):
    raw_checkpoint = torch.load(stock_checkpoint, weights_only=True)
    assert get_parameter_names(raw_checkpoint) <= get_parameter_names(
        load_checkpoint(STORED_DIRECTORY / "fork.pt")
    )


def test_drop_legacy_parameters_removes_same_entries_from_flat_fp16_state():
    """`--fp16` flattens only on a GPU, so the test builds its state from the per-parameter state."""

    def flatten_exp_avg(checkpoint):
        state = checkpoint["last_optimizer_state"]["state"]
        sizes = [
            weight.numel()
            for name, weight in checkpoint["model"].items()
            if "weight" in name or "bias" in name
        ]
        keys = checkpoint["last_optimizer_state"]["param_groups"][0]["params"]
        pairs = zip(keys, sizes, strict=False)  # aligned for the encoder, the only part whose sizes are used
        return torch.cat(
            [state[key]["exp_avg"].flatten() if key in state else torch.zeros(size) for key, size in pairs]
        )

    checkpoint = torch.load(STORED_DIRECTORY / "makers.pt", weights_only=True)
    checkpoint["last_optimizer_state"] = {
        "state": {0: {"exp_avg": flatten_exp_avg(checkpoint)}},
        "param_groups": [{"params": [0]}],
    }
    drop_legacy_parameters(checkpoint)
    expected = flatten_exp_avg(load_checkpoint(STORED_DIRECTORY / "makers.pt"))
    assert torch.equal(checkpoint["last_optimizer_state"]["state"][0]["exp_avg"], expected)
