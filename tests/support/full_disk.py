"""Simulates a full disk without privileges."""

import contextlib
import resource


@contextlib.contextmanager
def limit_file_size(size):
    """Writing fails once a file has this many bytes. Python ignores the signal that comes with the error."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
