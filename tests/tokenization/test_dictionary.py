import io

import pytest
from fairseq.data import Dictionary
from hypothesis import given
from hypothesis import strategies as st

from divgen_fairseq.errors import InputError
from divgen_fairseq.tokenization.dictionary import (
    EOS_ID,
    SPECIAL_SYMBOLS,
    UNK_ID,
    TokenEncoder,
    build_symbols,
    read_entries,
    read_symbols,
    sort_by_frequency,
    write_dictionary,
)

SYMBOL = st.text("a1 #\0\ufeff\u2028\x0c\x85é", min_size=1, max_size=3)


@given(st.lists(st.tuples(SYMBOL, st.integers(-1, 99)), max_size=6))
def test_read_entries_matches_fairseq(tmp_path_factory, entries):
    text = "first 1\n" + "".join(f"{symbol} {count} #fairseq:overwrite\n" for symbol, count in entries)
    path = tmp_path_factory.getbasetemp() / "dict.txt"
    path.write_text(text, encoding="utf-8")
    # The patched `Dictionary.load` calls `read_entries` for a path, and fairseq's parser for a file object.
    actual, expected = Dictionary.load(str(path)), Dictionary.load(io.StringIO(text))
    assert (actual.symbols, actual.count, actual.indices) == (
        expected.symbols,
        expected.count,
        expected.indices,
    )


@pytest.mark.parametrize(
    ("contents", "reason"),
    [
        (b"a 1\nb\t2\n", "line 2"),
        (b"a 1\n\na 2\n", "line 3: the dictionary already has 'a'"),
        (b"<pad> 1\n", "already has '<pad>'"),
        ("a 1\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_read_entries_names_file_when_invalid(tmp_path, contents, reason):
    (tmp_path / "dict.txt").write_bytes(contents)
    with pytest.raises(InputError, match=rf"dict\.txt.*{reason}"):
        read_entries(tmp_path / "dict.txt", ["<pad>"])


def test_write_dictionary_matches_fairseq_when_sorted_by_frequency(tmp_path):
    token_counts = {"b": 2, "é": 5, "a": 2, "<unk>": 9, "madeupword0000": 1, "unused": 0}
    expected = Dictionary()
    for token, count in token_counts.items():
        expected.add_symbol(token, n=count)
    expected.finalize()
    expected.save(str(tmp_path / "expected"))
    symbols = build_symbols(sort_by_frequency(token_counts))
    write_dictionary(tmp_path / "actual", symbols, [token_counts.get(symbol, 0) for symbol in symbols])
    assert (tmp_path / "actual").read_bytes() == (tmp_path / "expected").read_bytes()
    assert read_symbols(tmp_path / "actual") == expected.symbols


def test_token_encoder_maps_literal_special_symbols_to_unknown():
    token_ids = TokenEncoder([*SPECIAL_SYMBOLS, "a"]).encode(["a", "</s>", "<pad>", "b"])
    assert token_ids == [4, UNK_ID, UNK_ID, UNK_ID, EOS_ID]
