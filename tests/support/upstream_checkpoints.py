"""Checkpoints in the layout of jarfo/joint and zhangying9128/RRM, which fairseq 0.6 to 0.8 wrote."""

from argparse import Namespace

import torch
from fairseq.logging.meters import AverageMeter

_COMMON_ARGS = {
    "task": "translation",
    "data": ["data-bin/iwslt14.joined-dictionary.de-en"],
    "user_dir": "models",
    "left_pad_source": "True",
    "left_pad_target": "False",
    "max_source_positions": 1024,
    "max_target_positions": 1024,
    "max_sentences": None,
    "ddp_backend": "no_c10d",
    "criterion": "label_smoothed_cross_entropy",
    "label_smoothing": 0.1,
    "optimizer": "adam",
    "adam_betas": "(0.9, 0.98)",
    "lr_scheduler": "inverse_sqrt",
    "lr": [0.001],
    "min_lr": 1e-9,
    "encoder_embed_path": "pretrained-emb/src_embeddings.txt",
    "decoder_embed_path": None,
    "encoder_embed_dim": 16,
    "decoder_embed_dim": 16,
    "decoder_ffn_embed_dim": 32,
    "decoder_attention_heads": 2,
    "share_all_embeddings": True,
    "share_decoder_input_output_embed": True,
    "dropout": 0.3,
    "attention_dropout": 0.1,
    "relu_dropout": 0.0,
}


def build_joint_weights(vocabulary_size, layer_count):
    """Return a random state dict with hidden size 16 and upstream's parameter names."""
    torch.manual_seed(0)
    embedding, weights = torch.randn(vocabulary_size, 16) / 4, {}
    for stack in ("encoder", "decoder"):
        weights[f"{stack}.embed_language"] = torch.randn(16) / 4
        weights[f"{stack}.version"] = torch.tensor([2.0])
        weights[f"{stack}.embed_tokens.weight"] = embedding
        weights[f"{stack}.embed_positions._float_tensor"] = torch.zeros(1)
    shapes = {
        "self_attn.in_proj_": (48, 16),
        "self_attn.out_proj.": (16, 16),
        "self_attn_layer_norm.": (16,),
        "fc1.": (32, 16),
        "fc2.": (16, 32),
        "final_layer_norm.": (16,),
    }
    for index in range(layer_count):
        for name, shape in shapes.items():
            weights[f"decoder.layers.{index}.{name}weight"] = torch.randn(shape) / 3 + (len(shape) == 1)
            weights[f"decoder.layers.{index}.{name}bias"] = torch.randn(shape[0]) / 10
    return weights


def save_upstream_checkpoint(path, weights, **args):
    """Write `weights` and `args` in torch's pre-1.6 format, and return `path`."""
    history = {
        "criterion_name": "LabelSmoothedCrossEntropyCriterion",
        "optimizer_name": "FairseqAdam",
        "lr_scheduler_state": {"best": 4.0},
        "num_updates": 85000,
    }
    checkpoint = {
        "args": Namespace(**_COMMON_ARGS | args),
        "model": weights,
        "optimizer_history": [history],
        "last_optimizer_state": {"state": {}, "param_groups": [{"params": []}]},
        "extra_state": {
            "train_iterator": {"epoch": 77, "iterations_in_epoch": 0},
            "train_meters": {"train_loss": AverageMeter()},
        },
    }
    torch.save(checkpoint, path, _use_new_zipfile_serialization=False)
    return path
