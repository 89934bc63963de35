"""`fairseq-hydra-train` with the example YAML, and named architectures under both trainers."""

import re

import pytest

from tests.support.checkpoints import assert_same_weights
from tests.support.commands import PLUGIN, TINY_TRANSFORMER
from tests.support.models import JOINT, RRM, RRM_TRANSFORMER

VOCAB_SIZE = 40
TINY_OVERRIDES = (
    "+model.decoder_layers=2 +model.decoder_embed_dim=16 +model.decoder_ffn_embed_dim=32 "
    "+model.decoder_attention_heads=2 +model.dropout=0.0 +model.attention_dropout=0.0 "
    "model.compute_dtype=fp32"
)
EXAMPLE_AS_FLAGS = (
    "--max-tokens 4000 --batch-size 256 --optimizer fused_adam --adam-betas 0.9,0.98 --adam-eps 1e-9 "
    "--weight-decay 0.0001 --lr 0.001 --lr-scheduler inverse_sqrt --warmup-updates 2 "
    "--warmup-init-lr 1e-7"
)


def run_hydra_train(commands, data, *overrides, **options):
    config = ("--config-dir", PLUGIN.parent / "examples" / "hydra", "--config-name rrm_iwslt14")
    short_run = (
        "common.cpu=true dataset.num_workers=0 optimization.max_update=2 lr_scheduler.warmup_updates=2"
    )
    return commands.run("hydra-train", *config, f"'task.data={data}'", short_run, *overrides, **options)


def test_hydra_example_matches_equivalent_flags(commands, joined_data, tmp_path):
    run_hydra_train(commands, joined_data, TINY_OVERRIDES, f"'checkpoint.save_dir={tmp_path / 'yaml'}'")
    commands.train(joined_data, tmp_path / "flags", JOINT, RRM, EXAMPLE_AS_FLAGS)
    assert_same_weights(tmp_path / "yaml", tmp_path / "flags")
    from_yaml, from_flags = (
        commands.generate(joined_data, tmp_path / name / "checkpoint_last.pt") for name in ("yaml", "flags")
    )
    assert from_yaml.get_column("P") == from_flags.get_column("P") != []


def test_hydra_rrm_transformer_with_itf_matches_equivalent_flags(commands, joined_data, tmp_path):
    names, values = TINY_TRANSFORMER.split()[::2], TINY_TRANSFORMER.split()[1::2]
    sizes = [
        f"+model.{name[2:].replace('-', '_')}={value}" for name, value in zip(names, values, strict=True)
    ]
    model = (
        "model._name=rrm_transformer_iwslt_de_en model.compute_dtype=fp32 +model.share_all_embeddings=true"
    )
    overrides = f"+criterion.itf_lambda=0.4 'checkpoint.save_dir={tmp_path / 'yaml'}'"
    run_hydra_train(commands, joined_data, model, *sizes, overrides)
    flags = "--share-all-embeddings --itf-lambda 0.4"
    commands.train(joined_data, tmp_path / "flags", RRM_TRANSFORMER, RRM, EXAMPLE_AS_FLAGS, flags)
    assert_same_weights(tmp_path / "yaml", tmp_path / "flags")
    assert (
        len(
            commands.generate(
                joined_data, tmp_path / "yaml" / "checkpoint_last.pt", "--max-len-b 2"
            ).get_column("H")
        )
        == 13
    )


@pytest.mark.parametrize(
    ("override", "expected_text"),
    [
        ("criterion.rrm_alpha=-1", "--rrm-alpha"),
        ("+criterion.rrm_alhpa=1", "rrm_alhpa"),
        ("+model.decoder_layres=1", "decoder_layres"),
    ],
)
def test_hydra_names_invalid_override(commands, joined_data, override, expected_text):
    run_hydra_train(commands, joined_data, TINY_OVERRIDES, override, check=False).assert_fails_with(
        expected_text
    )


def count_transformer_parameters(embed_dim, ffn_dim):
    attention, feed_forward, norm = (
        4 * (embed_dim * embed_dim + embed_dim),
        2 * embed_dim * ffn_dim + ffn_dim + embed_dim,
        2 * embed_dim,
    )
    layers = 6 * (attention + feed_forward + 2 * norm) + 6 * (2 * attention + feed_forward + 3 * norm)
    return layers + 3 * VOCAB_SIZE * embed_dim + VOCAB_SIZE * (embed_dim + 1)


JOINT_PARAMETER_COUNT = 11_057_152 + 256 * VOCAB_SIZE + VOCAB_SIZE * (256 + 1)


@pytest.mark.parametrize("trainer", ["flags", "hydra"])
@pytest.mark.parametrize(
    ("arch", "parameter_count"),
    [
        ("rrm_transformer", count_transformer_parameters(512, 2048)),
        ("rrm_transformer_iwslt_de_en", count_transformer_parameters(512, 1024)),
        ("joint_attention_iwslt_de_en", JOINT_PARAMETER_COUNT),
        ("local_joint_attention_iwslt_de_en", JOINT_PARAMETER_COUNT),
    ],
)
def test_architecture_has_expected_parameter_count(
    commands, joined_data, tmp_path, trainer, arch, parameter_count
):
    # A learning rate below --stop-min-lr stops fairseq once the model is built: training would take seconds.
    if trainer == "hydra":
        result = run_hydra_train(commands, joined_data, f"model._name={arch} optimization.stop_min_lr=1")
    else:
        result = commands.train(joined_data, tmp_path, "--arch", arch, RRM, "--stop-min-lr 1")
    assert re.search(r"model params: ([\d,]+)", result.output)[1] == f"{parameter_count:,}"
