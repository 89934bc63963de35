"""The command lines of jarfo/joint and zhangying9128/RRM."""

import shlex

import pytest
import torch
from fairseq import options

from divgen_fairseq.errors import InputError
from tests.support.building import build_training_setup
from tests.support.checkpoints import assert_same_weights
from tests.support.models import JOINT, RRM

IWSLT_SCHEDULE = (
    "--distributed-world-size 1 --device-id 0 --clip-norm 0 --optimizer adam --lr 0.001 --max-tokens 4000 "
    "--weight-decay 0.0001 --lr-scheduler inverse_sqrt --warmup-updates 4000 --warmup-init-lr 1e-07 "
    "--adam-betas '(0.9, 0.98)' --adam-eps 1e-09 --keep-last-epochs 10 --ddp-backend=no_c10d "
    "--no-progress-bar"
)
SMOOTHING = "--criterion label_smoothed_cross_entropy --label-smoothing 0.1"


def parse_flags(flags):
    return options.parse_args_and_arch(options.get_training_parser(), ["data", *shlex.split(flags)])


def test_train_matches_native_flags_given_rrm_command_line(commands, joined_data, tmp_path):
    embeddings = tmp_path / "src_embeddings.txt"
    embeddings.write_text(f"1 16\n</s> {'0.5 ' * 16}\n")
    common_flags = (JOINT, IWSLT_SCHEDULE, "--encoder-embed-path", embeddings)
    upstream_flags = f"--share-all-embeddings --min-lr 1e-09 {SMOOTHING} --RRM --RRM-scale 0.2"
    result = commands.train(joined_data, tmp_path / "upstream", *common_flags, upstream_flags)
    commands.train(joined_data, tmp_path / "native", *common_flags, RRM, "--rrm-alpha 0.2")
    assert float(result.get_records("train_inner")[0]["rrm_loss"]) > 0
    assert_same_weights(tmp_path / "upstream", tmp_path / "native")
    embeddings.unlink()
    assert (
        len(commands.generate(joined_data, tmp_path / "upstream" / "checkpoint_last.pt").get_column("H"))
        == 13
    )


def test_train_follows_upstream_cosine_schedule_given_max_lr(commands, joined_data, tmp_path):
    schedule = (
        "--lr-scheduler cosine --warmup-init-lr 1e-7 --warmup-updates 1 --lr-shrink 1 --max-lr 0.0009 "
        "--lr 1e-4 --min-lr 1e-9 --t-mult 1 --lr-period-updates 4 --max-update 3"
    )
    records = commands.train(joined_data, tmp_path, JOINT, schedule).get_records("train_inner")
    assert [float(record["lr"]) for record in records] == pytest.approx([9e-4, 7.8284e-4, 5e-4], rel=1e-4)


def test_min_lr_sets_stop_min_lr_unless_scheduler_defines_it():
    assert parse_flags(f"{JOINT} --lr-scheduler inverse_sqrt --min-lr 1e-9").stop_min_lr == 1e-9
    args = parse_flags(f"{JOINT} --lr-scheduler cosine --lr 0.1 --min-lr 0.01")
    assert (args.lr, args.min_lr, args.stop_min_lr) == ([0.1], 0.01, -1)


@pytest.mark.parametrize(
    ("arch", "expected"),
    [
        ("joint_attention", (512, 2048, 8, 0.1, 0, None)),
        ("joint_attention --encoder-embed-dim 64", (64, 2048, 8, 0.1, 0, None)),
        ("joint_attention_wmt_en_de", (512, 2048, 8, 0.1, 0, None)),
        ("joint_attention_wmt_en_de_big", (1024, 4096, 16, 0.3, 0.1, None)),
        ("joint_attention_wmt_en_fr_big", (1024, 4096, 16, 0.1, 0.1, None)),
        ("local_joint_attention_wmt_en_de_big", (1024, 4096, 16, 0.3, 0.1, "7,15,31" + ",63" * 11)),
        ("local_joint_attention_wmt_en_fr_big", (1024, 4096, 16, 0.1, 0.1, "7,15,31" + ",63" * 11)),
    ],
)
def test_architecture_has_upstream_sizes(arch, expected):
    args = parse_flags(f"--arch {arch}")
    sizes = (args.decoder_embed_dim, args.decoder_ffn_embed_dim, args.decoder_attention_heads)
    assert (*sizes, args.dropout, args.attention_dropout, args.kernel_size_list) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--RRM", "--RRM and --RRM-scale must be passed together"),
        ("--RRM --RRM-scale 1", "--RRM needs --criterion label_smoothed_cross_entropy"),
        ("--encoder-embed-dim 8", r"--encoder-embed-dim \(8\) must equal --decoder-embed-dim"),
        ("--max-lr 1", "has no --max-lr"),
        ("--encoder-embed-path missing.txt", "cannot read missing.txt"),
        ("--encoder-embed-path a.txt --token-table-from b.pt", "would overwrite --encoder-embed-path"),
    ],
)
def test_build_names_flag_when_inconsistent(joined_data, flags, message):
    with pytest.raises(InputError, match=message):
        build_training_setup(joined_data, JOINT, flags)


@pytest.mark.parametrize("header", ["2 16\n", ""])
def test_embed_path_overwrites_only_listed_tokens(joined_data, tmp_path, header):
    baseline = build_training_setup(joined_data, JOINT)
    path, values = tmp_path / "embeddings.txt", " ".join(map(str, range(16)))
    path.write_text(f"{header}{baseline.task.target_dictionary[7]} {values}\nunlisted {values}\n")
    expected = baseline.model.source_embedding_weight.detach().clone()
    expected[7] = torch.arange(16)
    assert torch.equal(
        build_training_setup(
            joined_data, JOINT, f"--encoder-embed-path {path}"
        ).model.source_embedding_weight,
        expected,
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("</s> 1 2", "line 2 has 2 values, but --decoder-embed-dim is 16"),
        ("</s>" + " x" * 16, "line 2 has a value that is not a finite number"),
        ("unlisted" + " 1" * 16, "has no token of the dictionary"),
    ],
)
def test_embed_path_rejects_invalid_file(joined_data, tmp_path, line, message):
    path = tmp_path / "embeddings.txt"
    path.write_text(f"1 16\n{line}\n")
    with pytest.raises(InputError, match=message):
        build_training_setup(joined_data, JOINT, f"--encoder-embed-path {path}")
