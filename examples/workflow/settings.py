"""Merges a recipe's command line and its preset into one namespace."""

import argparse
import math
import os
import re
import shlex
import tomllib
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

from divgen_fairseq.cli._arguments import list_flag_names, parse_positive_int
from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.text import read_lines

STAGES = ("prepare", "baseline", "sweep", "train", "decode", "report")


def make_absolute(path: str) -> str:
    """Prefix `path` with the shell's $PWD, without normalizing it, as `legacy_name.sh` requires."""
    directory = os.environ.get("PWD", "")
    return os.path.join(directory if os.path.realpath(directory or "/") == os.getcwd() else os.getcwd(), path)


def check_paths(settings: argparse.Namespace, *names: str) -> None:
    """Require that the options `names` are unset or existing paths, and make them absolute in `settings`."""
    for name in names:
        if path := getattr(settings, name):
            if not os.path.exists(path):
                raise InputError(f"--{name.replace('_', '-')} {path} does not exist. Check the path.")
            setattr(settings, name, make_absolute(path))


def _is_valid_value(value: Any, default: Any) -> bool:
    if type(default) in (int, float):
        return type(value) in (int, type(default)) and 0 <= value < math.inf
    if type(value) is type(default) is list:  # If the default is empty or has a float, any number is valid.
        default_item = 0.0 if not default or float in map(type, default) else default[0]
        return all(_is_valid_value(item, default_item) for item in value)
    if type(value) is type(default) is dict:
        return all(isinstance(item, str) for item in value.values())
    return type(value) is type(default)


def load_preset(directory: Path, size: str) -> dict[str, Any]:
    """Return the preset `size`, a name in `directory` or a path, on top of the preset that is its `base`."""
    path = directory / f"{size}.toml" if size in ("paper", "small") else Path(size)
    if not path.is_file():
        raise InputError(f"--size must be paper, small or a TOML file, but is {size!r}.")
    try:
        preset = tomllib.loads("\n".join(read_lines(str(path))))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"--size {size} is not TOML: {error}. See {directory}/paper.toml.") from None
    if size == "paper":
        return preset
    if (base_name := preset.pop("base", "paper")) not in ("paper", "small"):
        raise InputError(f"--size {size}: base must be paper or small, but is {base_name!r}.")
    defaults = load_preset(directory, "paper")
    for key, value in preset.items():
        if key not in defaults:
            raise InputError(f"--size {size} has the unknown key {key}. See {directory}/paper.toml.")
        if not _is_valid_value(value, defaults[key]):
            raise InputError(
                f"--size {size}: {key} must have the type of {defaults[key]!r} and no negative number, "
                f"but is {value!r}."
            )
    return load_preset(directory, base_name) | preset


def check_sweep_settings(
    settings: argparse.Namespace, batch_key: str, required_keys: str, swept_flags: str
) -> None:
    """Require that `--ranks` divides `batch_key`, `required_keys` are set, and no `swept_flags` follow --."""
    for flag in list_flag_names(settings.training_flags):
        if flag in ("--criterion", "--itf-lambda", "--distributed-world-size", *swept_flags.split()):
            raise InputError(f"{flag} after -- would override every system's own. Use --ranks or --size.")
    for key in (batch_key, "updates_per_second", *required_keys.split()):
        if not getattr(settings, key):
            raise InputError(f"--size {settings.size}: {key} must not be empty or 0.")
    if (batch_size := getattr(settings, batch_key)) % settings.ranks:
        unit = batch_key.split("_")[0]
        raise InputError(f"--ranks must divide an update's {batch_size} {unit}, but is {settings.ranks}.")
    check_paths(settings, "profile")
    if settings.launcher and (settings.profile or settings.jobs > 1):
        raise InputError("--launcher cannot be combined with --jobs or --profile, which assign the GPUs.")


def add_sweep_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that the sweeps share to `parser`."""
    parser.add_argument("--size", help="paper (default; needs a GPU), small (for a CPU), or a TOML preset")
    parser.add_argument("--stage", choices=STAGES, help="run only this stage")
    parser.add_argument("--jobs", type=parse_positive_int, default=1, help="parallel runs (default: 1)")
    parser.add_argument("--ranks", type=parse_positive_int, help="GPUs that share each update (default: 1)")
    parser.add_argument("--launcher", type=shlex.split, help="starts those ranks, as srun does")
    parser.add_argument("--profile", help="a Snakemake profile for a cluster")
    parser.add_argument("--dry-run", action="store_true", help="list the remaining runs, with estimates")
    parser.set_defaults(size="paper")


def parse_settings(name: str, recipe: ModuleType, arguments: Sequence[str]) -> argparse.Namespace:
    """Parse the `arguments` of the recipe `name`. The flags after "--" become `training_flags`."""
    parser = argparse.ArgumentParser(
        prog="quickstart.sh" if name == "quickstart" else f"{name}/run.sh",
        description=recipe.__doc__,
        epilog="Flags after -- go to every fairseq-train. Run the same command again to resume.",
        allow_abbrev=False,
        add_help=False,
    )
    parser.add_argument("-h", "--help", action="store_true", help="show this message")
    parser.add_argument("--out", type=Path, default=f"{name}-out", help="for results (default: %(default)s)")
    parser.set_defaults(size=None, stage=None, jobs=None, ranks=1, launcher=[], profile=None, dry_run=False)
    recipe.add_arguments(parser)
    end = arguments.index("--") if "--" in arguments else len(arguments)
    words = iter(arguments[:end])  # argparse would read a value such as --keep-leaks as an option.
    options = [f"{word}={next(words, '')}" if word == "--prepare" else word for word in words]
    # An unset shell variable must not select a default.
    for previous_word, word in pairwise(["an option", *options]):
        if not word or re.fullmatch(r"--[\w-]+=", word):
            parser.error(f"{word[:-1] or previous_word} needs a value, but it is empty.")
    args = parser.parse_args(options)
    if args.help:  # Unlike argparse's own action, this follows the check for unknown options.
        parser.print_help()
        parser.exit()
    preset = load_preset(Path(recipe.__file__).parent, args.size) if args.size else {}
    overrides = {key: value for key, value in vars(args).items() if value is not None or key not in preset}
    settings = argparse.Namespace(**preset | overrides, training_flags=arguments[end + 1 :], device_lists=[])
    needs_gpu = preset.get("needs_gpu") and "--cpu" not in settings.training_flags
    settings.gpu_count = settings.ranks if needs_gpu else 0
    return settings
