"""Checks that writing an output file destroys neither an input nor another program's file."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from divgen_fairseq.errors import InputError

_HTML_HEAD_BYTES = 2**16
_HTML_TITLE = re.compile(rb"\s*<!DOCTYPE html>.*?<title>(.*?)</title>", re.DOTALL)


def check_output_file(
    path: str | os.PathLike[str],
    *,
    flag: str,
    input_paths: Iterable[str | os.PathLike[str] | None],
    is_own_output: Callable[[Path], bool],
    overwrite: bool,
) -> None:
    """Raise `InputError` unless a command may write to `path`.

    A new path, an empty file, a device, a pipe and the command's own earlier output may be written.

    Args:
        path: The output file.
        flag: The option that specified `path`, for the error message.
        input_paths: The files that the command reads. `None` stands for an option that was not given.
        is_own_output: Whether the contents of an existing file show that this command wrote it.
        overwrite: The value of `--overwrite`, which allows replacing any file.
    """
    output_path = Path(path)
    if output_path.is_dir():
        raise InputError(f"{flag} {path} is a directory. Name a file inside it.")
    if overwrite or not output_path.is_file():
        return
    remedy = "Name another file, or pass --overwrite to replace it."
    if any(os.path.exists(name) and output_path.samefile(name) for name in input_paths if name):
        raise InputError(f"{flag} {path} is one of the inputs. {remedy}")
    if output_path.stat().st_size and not is_own_output(output_path):
        raise InputError(f"{flag} {path} exists and is not an output of this command. {remedy}")


def has_html_title(path: Path, title_suffix: str) -> bool:
    """Return whether a file is an HTML page with a given title, which identifies a generated report.

    Args:
        path: An existing file of any type.
        title_suffix: The text with which the page's `<title>` must end.
    """
    with path.open("rb") as file:
        match = _HTML_TITLE.match(file.read(_HTML_HEAD_BYTES))
    return match is not None and match[1].endswith(title_suffix.encode())
