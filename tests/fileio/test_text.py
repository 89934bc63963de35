import gzip

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.text import read_lines

LINE = st.text(st.characters(codec="utf-8", exclude_characters="\0\n\r\ufeff"), max_size=8)
ENCODINGS = st.sampled_from([("", "utf-8"), *(("\ufeff", e) for e in ("utf-8", "utf-16-le", "utf-16-be"))])


@given(st.lists(LINE, min_size=1), ENCODINGS, st.sampled_from(["\n", "\r\n"]), st.booleans(), st.booleans())
def test_read_lines_restores_lines_in_every_encoding(
    tmp_path_factory, lines, encoding, ending, has_final_newline, is_compressed
):
    bom, codec = encoding
    data = (bom + ending.join(lines) + ending * (has_final_newline or not lines[-1])).encode(codec)
    path = tmp_path_factory.getbasetemp() / "encoded"
    path.write_bytes(gzip.compress(data) if is_compressed else data)
    assert read_lines(path) == lines


def test_read_lines_splits_only_at_lf_when_file_has_lf(tmp_path):
    line = "a\u2028b\x0cc\rd\x85e"
    (tmp_path / "text").write_bytes(f"{line}\n\n\ufeffjoined by cat".encode())
    assert read_lines(tmp_path / "text") == [line, "", "joined by cat"]


@seed(0)
@given(st.lists(LINE, min_size=1), ENCODINGS, st.booleans())
def test_read_lines_splits_at_cr_when_file_has_no_lf(tmp_path_factory, lines, encoding, is_compressed):
    bom, codec = encoding
    data = (bom + "".join(f"{line}\r" for line in lines)).encode(codec)
    path = tmp_path_factory.getbasetemp() / "cr_only"
    path.write_bytes(gzip.compress(data) if is_compressed else data)
    assert read_lines(path) == lines


@pytest.mark.parametrize("ending", ["", "\n", "\r\n"])
def test_read_lines_splits_at_cr_when_only_last_line_differs(tmp_path, ending):
    (tmp_path / "text").write_bytes(f"one\rtwo{ending}".encode())
    assert read_lines(tmp_path / "text") == ["one", "two"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"fine\n" * 5000 + b"caf\xe9\n", "line 5001: not valid UTF-8"),
        (gzip.compress(b"fine\n" * 5000)[:-20], "truncated"),
        (b"fine\nbi\0nary\n", "line 2: contains a NUL"),
        (b"one\rtwo\rcaf\xe9\r", "line 3: not valid UTF-8"),
        (b"PK\x03\x04\x14\0\xff", "is a ZIP archive"),
    ],
    ids=["latin-1", "truncated", "binary", "old-mac", "zip"],
)
def test_read_lines_names_file_and_cause_when_file_is_invalid(tmp_path, data, message):
    (tmp_path / "bad").write_bytes(data)
    with pytest.raises(InputError, match=f"bad.*{message}"):
        read_lines(tmp_path / "bad")
