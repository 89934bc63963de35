"""Reading text files, with detection of compression, encoding and line endings."""

import contextlib
import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator
from typing import Any

from divgen_fairseq.errors import InputError

STDIN = "-"
_GZIP_MAGIC = b"\x1f\x8b"
_BUFFER_SIZE = 1 << 20
_BINARY_SIGNATURES = {
    b"PK\x03\x04": "a ZIP archive or a spreadsheet",
    b"PAR1\x15": "a Parquet file",
    b"\xfd7zXZ": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
}


def get_display_name(path: str | os.PathLike[str]) -> str:
    """Return the name of an input for use in messages.

    Args:
        path: A file, or "-" for standard input.
    """
    return "standard input" if path == STDIN else os.fspath(path)


def read_lines(path: str | os.PathLike[str]) -> list[str]:
    """Return the lines that `iter_lines` yields.

    Args:
        path: A file, or "-" for standard input.
    """
    return list(iter_lines(path))


def iter_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    """Yield the lines of a UTF-8 or UTF-16 file, gzipped or not, without their line endings.

    Empty lines are kept. Lines end in LF or CRLF, or in CR if no unquoted LF precedes the last character.
    U+2028, a form feed or an isolated CR does not end a line, since that would misalign a parallel corpus.

    Args:
        path: A file, or "-" for standard input.
    """
    name = get_display_name(path)
    line_number = 0
    try:
        with _open_text(path) as text:
            for line_number, line in enumerate(text, 1):
                if "\0" in line:
                    raise InputError(f"{name}, line {line_number}: contains a NUL byte. Pass a text file.")
                # Files joined by `cat` keep their byte-order marks, each at the start of a line.
                yield line.rstrip("\r\n").lstrip("\ufeff")
    except UnicodeDecodeError as error:
        valid_bytes = error.object[: error.start]
        line_number += 1 + (valid_bytes.count(b"\n") or valid_bytes.count(b"\r"))
        raise InputError(
            f"{name}, line {line_number}: not valid {error.encoding.upper()} text. Save the file as UTF-8, "
            "for example with: iconv -f WINDOWS-1252 -t UTF-8"
        ) from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{name}: the gzip file is corrupt or truncated ({error}). Copy it again.") from None


@contextlib.contextmanager
def _open_text(path: str | os.PathLike[str]) -> Iterator[io.TextIOWrapper]:
    with open(
        sys.stdin.fileno() if path == STDIN else path, "rb", _BUFFER_SIZE, closefd=path != STDIN
    ) as file:
        stream: Any = file
        if stream.peek(2).startswith(_GZIP_MAGIC):
            stream = io.BufferedReader(gzip.GzipFile(fileobj=file), _BUFFER_SIZE)
        for signature, description in _BINARY_SIGNATURES.items():
            if stream.peek().startswith(signature):
                raise InputError(f"{get_display_name(path)} is {description}. Extract or export it as text.")
        encoding = json.detect_encoding(stream.peek(4))
        prefix = stream.peek().decode(encoding, "ignore")
        # A spreadsheet that ends rows in CR writes LF inside quoted cells.
        unquoted_text = re.sub(r'"[^"]*"', "", prefix[:-1])
        is_cr_only = "\r" in prefix.removesuffix("\r\n") and "\n" not in unquoted_text
        with io.TextIOWrapper(stream, encoding=encoding, newline=None if is_cr_only else "\n") as text:
            yield text
