"""Errors that commands print as a short message instead of a traceback."""

import errno
import os
import sys

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class InputError(ValueError):
    """A file, flag or argument is invalid. The message names it and the remedy."""


def format_os_error(error: OSError, output_path: str | os.PathLike[str] | None = None) -> str:
    """Return a message that names the file, the cause and the remedy.

    Args:
        error: The failure of a file operation.
        output_path: The file being written, if any. A failed `write` call does not name it.
    """
    if error.errno in DISK_FULL_ERRNOS:
        name = output_path or error.filename or "the output"
        return f"cannot write {name}: {error.strerror}. Free some space, or write to another disk."
    if output_path:
        return f"cannot write {output_path}: {error.strerror}. Choose another path."
    if error.filename is None:
        return str(error)
    if error.errno == errno.EROFS:
        return format_os_error(error, output_path=error.filename)
    remedy = "its permissions" if isinstance(error, PermissionError) else "the path"
    return f"{error.filename}: {error.strerror}. Check {remedy}."


def discard_broken_stdout() -> None:
    """Redirect standard output to the null device if it is unwritable, so that exit does not fail again."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
