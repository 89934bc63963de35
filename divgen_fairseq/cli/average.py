"""Average the weights of checkpoints.

examples:
  divgen average checkpoints/ --last 10 --out averaged.pt
  divgen average checkpoints/checkpoint_*_*000.pt --out averaged.pt
"""

import argparse
import re
from pathlib import Path

from divgen_fairseq.cli._arguments import add_overwrite_argument, parse_positive_int
from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.overwrite import check_output_file

# fairseq puts --checkpoint-suffix after the epoch. Its other files start "checkpoint_" or "checkpoint.".
_EPOCH_FILE_PATTERN = re.compile(r"checkpoint(\d+)(.*)\.pt")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoints", type=Path, nargs="+", metavar="CHECKPOINT", help="files, or a --save-dir with --last"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the averaged checkpoint")
    parser.add_argument("--last", type=parse_positive_int, metavar="N", help="average only the last N epochs")
    parser.add_argument(
        "--include-final",
        action="store_true",
        help="with --last: if training stopped mid-epoch, count checkpoint_last.pt as the last epoch",
    )
    add_overwrite_argument(parser)


def run(args: argparse.Namespace) -> None:
    if args.include_final and args.last is None:
        raise InputError(
            "--include-final requires --last. Add it, or list checkpoint_last.pt among the files."
        )
    paths = select_checkpoints(args.checkpoints, args.last, args.include_final)

    from divgen_fairseq.adapters.checkpoints.averaging import average_checkpoints, is_averaged_checkpoint

    check_output_file(
        args.out,
        flag="--out",
        input_paths=paths,
        is_own_output=is_averaged_checkpoint,
        overwrite=args.overwrite,
    )
    print("averaging", *paths, sep="\n  ", flush=True)
    average_checkpoints(paths, args.out)
    print(f"wrote {args.out}")


def select_checkpoints(
    input_paths: list[Path], epoch_count: int | None, include_final: bool = False
) -> list[Path]:
    """Return the files to average, in numeric order.

    Args:
        input_paths: Checkpoints, or directories of them.
        epoch_count: The number of epochs to average, or `None` for every file.
        include_final: Whether a `checkpoint_last.pt` that is newer than every epoch counts as an epoch.
    """
    for path in input_paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        if path.is_dir() and epoch_count is None:
            raise InputError(
                f"{path} is a directory. Pass the number of epochs to average, such as --last 10."
            )
    files = [file for path in input_paths for file in (path.iterdir() if path.is_dir() else [path])]
    files.sort(key=_make_numeric_sort_key)
    return files if epoch_count is None else _select_last_epochs(files, epoch_count, include_final)


def _make_numeric_sort_key(path: Path) -> list[int | str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))]


def _select_last_epochs(files: list[Path], epoch_count: int, include_final: bool) -> list[Path]:
    paths_by_run: dict[tuple[Path, str], list[Path]] = {}
    for file in files:
        if match := _EPOCH_FILE_PATTERN.fullmatch(file.name):
            paths_by_run.setdefault((file.parent, match[2]), []).append(file)
    if len(paths_by_run) > 1:
        examples = " and ".join(str(run[-1]) for run in paths_by_run.values())
        raise InputError(f"--last found epochs of several runs, such as {examples}. Pass the files of one.")
    epoch_paths = next(iter(paths_by_run.values()), [])
    if include_final and epoch_paths:
        ((directory, suffix),) = paths_by_run
        final_path = directory / f"checkpoint_last{suffix}.pt"
        if _is_newer(final_path, epoch_paths[-1]):
            epoch_paths.append(final_path)
    if len(epoch_paths) < epoch_count:
        raise InputError(
            f"--last is {epoch_count}, but found {len(epoch_paths)} epochs, in files like checkpoint12.pt. "
            f"Lower it, or train with --keep-last-epochs {epoch_count} and without --no-epoch-checkpoints."
        )
    return epoch_paths[-epoch_count:]


def _is_newer(final_path: Path, epoch_path: Path) -> bool:
    from divgen_fairseq.adapters.checkpoints.averaging import read_update_count

    if not final_path.is_file():
        raise InputError(f"--include-final requires {final_path}, which does not exist. Remove the flag.")
    return read_update_count(final_path) > read_update_count(epoch_path)
