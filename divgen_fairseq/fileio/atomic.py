"""Atomic replacement of output files and directories."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from divgen_fairseq.errors import DISK_FULL_ERRNOS, InputError, format_os_error


@contextlib.contextmanager
def atomic_write(
    path: str | os.PathLike[str], temporary_path: str | os.PathLike[str] | None = None, error_hint: str = ""
) -> Iterator[Path]:
    """Yield a temporary path, and rename the file or directory created there to `path` on success.

        with atomic_write("report.html") as temporary_path:
            temporary_path.write_text(html, encoding="utf-8")

    Args:
        path: The output path. A file replaces a file; a directory replaces only an empty directory.
        temporary_path: A fixed file path on the file system of `path`, so that a rerun reuses the disk space
            that a killed process left allocated. `path` itself is then replaced, and every `OSError` in the
            block is reported as a failure to write it. By default the temporary path is unique, symbolic
            links are followed and missing parent directories are created.
        error_hint: A sentence to append to the message of a write error.
    """
    path = destination = Path(path)
    with contextlib.ExitStack() as stack:
        if temporary_path is not None:
            temporary_path = Path(temporary_path)
            stack.callback(_remove_file, temporary_path)
            stack.enter_context(_report_write_error(path, error_hint))
        else:
            stack.enter_context(report_full_disk(path, error_hint))
            if path.is_char_device() or path.is_fifo():
                # /dev/null or a pipe must be written to, never replaced.
                yield path
                return
            destination = _resolve_destination(path)
            with _report_write_error(path, error_hint):
                destination.parent.mkdir(parents=True, exist_ok=True)
                # A rename is atomic only within one file system, so use the destination's directory.
                directory = tempfile.TemporaryDirectory(prefix=".divgen-", dir=destination.parent)
                temporary_path = Path(stack.enter_context(directory), destination.name)
        yield temporary_path
        with _report_write_error(path, error_hint):
            os.replace(temporary_path, destination)


@contextlib.contextmanager
def report_full_disk(path: str | os.PathLike[str], error_hint: str = "") -> Iterator[None]:
    """Convert a disk-full `OSError` to `InputError`. Other errors propagate, since they may be read errors.

    Args:
        path: The output path to name in the message.
        error_hint: A sentence to append to the message.
    """
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL_ERRNOS:
            raise
        raise _make_write_error(error, path, error_hint) from None


@contextlib.contextmanager
def _report_write_error(path: Path, error_hint: str) -> Iterator[None]:
    """Convert any `OSError` to an `InputError` that names `path` instead of the temporary path."""
    try:
        yield
    except OSError as error:
        raise _make_write_error(error, path, error_hint) from None


def _make_write_error(error: OSError, path: str | os.PathLike[str], error_hint: str) -> InputError:
    return InputError(f"{format_os_error(error, path)} {error_hint}".rstrip())


def _resolve_destination(path: Path) -> Path:
    destination = Path(os.path.realpath(path))
    # Replacing a mount point would fail only after all the work is done, and replacing the current directory
    # would leave the shell in a deleted directory.
    if destination.is_dir() and (os.path.ismount(destination) or destination.samefile(os.curdir)):
        raise InputError(
            f"cannot replace {destination}, a mount point or the current directory. "
            "Name a new path inside it."
        )
    return destination


def _remove_file(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
