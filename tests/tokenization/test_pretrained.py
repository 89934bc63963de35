import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from divgen_fairseq.errors import InputError
from divgen_fairseq.tokenization.pretrained import PretrainedTokenizer, save_tokenizer_json


@pytest.fixture(scope="module")
def gpt2_tokenizer(persona_data):
    return PretrainedTokenizer(persona_data("gpt2") / "tokenizer.json")


@given(
    st.lists(
        st.sampled_from(["<|endoftext|>", "<0x41>", "\u2581", "@@", " ", "<speaker1>"]) | st.text(max_size=4)
    )
)
def test_gpt2_tokenizer_round_trips_text_through_dictionary_symbols(gpt2_tokenizer, parts):
    text = " ".join("".join(parts).split())
    (pieces,) = gpt2_tokenizer.encode([text])
    assert gpt2_tokenizer.decode(pieces) == text
    assert " ".join(pieces).split() == pieces
    assert set(pieces) <= set(gpt2_tokenizer.list_pieces()[:-2])


def test_openai_gpt_tokenizer_uses_subword_nmt_markers(persona_data):
    tokenizer = PretrainedTokenizer(persona_data("openai-gpt") / "tokenizer.json")
    (pieces,) = tokenizer.encode(["I'm a Favourite \u65e5"])
    assert len(pieces) > 6
    assert " ".join(pieces).replace("@@ ", "") == "i ' m a favourite <unk>"
    assert tokenizer.decode(pieces) == "i'm a favourite <unk>"


def test_save_tokenizer_json_names_package_when_transformers_is_missing(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="pip install 'transformers"):
        save_tokenizer_json("any", tmp_path / "tokenizer.json")
