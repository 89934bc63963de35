"""Write a checkpoint that unmodified fairseq and CTranslate2 open without the plugin.

The RRM head and the optimizer state are removed. The translations do not change.

example:
  divgen export checkpoints/checkpoint_best.pt --out exported.pt
  ct2-fairseq-converter --model_path exported.pt --data_dir data-bin --output_dir ct2-model
"""

import argparse
from pathlib import Path

from divgen_fairseq.cli._arguments import add_overwrite_argument
from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.overwrite import check_output_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="an ITF or RRM Transformer")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the exported checkpoint")
    add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> None:
    if not args.checkpoint.is_file():
        raise InputError(f"{args.checkpoint} is not a file. Pass a checkpoint, such as checkpoint_best.pt.")

    from divgen_fairseq.adapters.checkpoints.export import export_checkpoint, is_exported_checkpoint

    check_output_file(
        args.out,
        flag="--out",
        input_paths=[args.checkpoint],
        is_own_output=is_exported_checkpoint,
        overwrite=args.overwrite,
    )
    export_checkpoint(args.checkpoint, args.out)
    print(f"wrote {args.out}")
