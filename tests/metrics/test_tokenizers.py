import pytest
from hypothesis import given, seed
from hypothesis import strategies as st
from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a

from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.text import read_lines
from divgen_fairseq.metrics import Settings, score
from divgen_fairseq.metrics.tokenizers import select_tokenizer

JAPANESE = ["今日はとても良い天気ですね。", "はい", "私は猫が好きです。猫が好きです。"]
CHINESE = ["今天天气很好。", "我喜欢猫，我喜欢猫。"]


def test_score_segments_chinese_by_default():
    length = score(CHINESE, metrics=["length"])["length"]
    assert length.score == (7 + 10) / 2
    assert "tok:zh" in length.signature


def test_score_segments_japanese_by_default():
    pytest.importorskip("MeCab", reason="needs the ja extra")
    repeat = score(JAPANESE[2:], ["私は猫が好きです。"], ["repeat"])["repeat"]
    assert repeat.score == 5  # 猫 が 好き です 。
    assert "tok:ja-mecab" in repeat.signature


def test_score_names_package_for_japanese_without_mecab(monkeypatch):
    monkeypatch.setattr("sacrebleu.tokenizers.tokenizer_ja_mecab.MeCab", None)
    with pytest.raises(InputError, match=r"sacrebleu\[ja\].*--tokenize char"):
        score(JAPANESE)


@pytest.mark.parametrize("tokenize", ["none", "13a"])
@pytest.mark.parametrize("lines", [JAPANESE, CHINESE, ["はい", "いいえ", "そう"]])
def test_score_rejects_space_based_tokenizer_for_unspaced_text(lines, tokenize):
    with pytest.raises(InputError, match="without spaces"):
        score(lines, settings=Settings(tokenize=tokenize))


@pytest.mark.parametrize(
    "line",
    [
        "今日 は とても 良い 天気 です ね 。",
        "中华 人民 共和国 成立 于 一九四九年",
        "we saw 東京スカイツリー today",
    ],
)
def test_score_keeps_words_of_segmented_text(line):
    length = score([line], metrics=["length"])["length"]
    assert length.score == len(line.split())
    assert "tok:none" in length.signature


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["I like cats."], "13a"),
        (["Bonjour, ça va ?", "Oui."], "13a"),
        (["मुझे बिल्ली पसंद है।"], "intl"),
        (["mr. smith , it &apos;s 3.5 in the u.s.", "&quot; yes &quot; ..."], "none"),
        (["no punctuation here"], "none"),
        (["ខ្ញុំចូលចិត្តញ៉ាំបាយ"], "char"),
        (["ຂ້ອຍມັກກິນເຂົ້າ"], "char"),
        (["ကျွန်တော်ထမင်းစားချင်တယ်"], "char"),
        (["ང་བོད་པ་ཡིན།"], "char"),
        (["ฉัน ชอบ กิน ข้าว"], "none"),
        (["a long sentence in english with many words in it", "今天天气很好。"], "zh"),
    ],
)
def test_select_tokenizer_matches_the_text_by_default(lines, expected):
    assert select_tokenizer(None, [lines]).signature == expected


@seed(0)
@given(st.text("a1é.,-&;<' \t\xa0\n", max_size=20))
def test_select_tokenizer_equals_sacrebleu_for_13a(line):
    assert select_tokenizer("13a", []).insert_spaces(line).split() == Tokenizer13a()(line).split()


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("iwslt14/test.de", "none"),
        ("opensubtitles/test.tgt", "none"),
        ("dailydialog/dialogues_test.original.txt", "none"),
        ("multi30k/test.de", "13a"),
        ("newstest2014/newstest2014.en.gz", "13a"),
        ("flores200/devtest.zh.gz", "zh"),
    ],
)
def test_select_tokenizer_matches_real_files(real_data, path, expected):
    assert select_tokenizer(None, [read_lines(real_data / path)]).signature == expected


@pytest.mark.parametrize(
    ("tokenize", "expected_length", "expected_signature"), [(None, 5, "tok:13a+unk|"), ("13a", 7, "tok:13a|")]
)
def test_score_keeps_unknown_token_as_one_word_by_default(tokenize, expected_length, expected_signature):
    length = score(["Yes, I <unk>."], metrics=["length"], settings=Settings(tokenize=tokenize))["length"]
    assert length.score == expected_length
    assert expected_signature in length.signature


def test_score_matches_unknown_reference_token_for_repeat_but_not_bleu():
    scores = score(["A <unk> b <unk> c d e f."], ["A <<unk>> b <<unk>> c d e f."], ["repeat", "bleu"])
    expected = score(["A <unk> b <unk> c d e f ."], ["A <<unk>> b <<unk>> c d e f ."], ["repeat", "bleu"])
    assert scores["repeat"].score == 0
    assert scores["bleu"].score == expected["bleu"].score < 100


@pytest.mark.parametrize(
    "texts",
    [
        [["i don &apos;t know <unk>"] * 9 + ["ask mr."]],
        [["yes , we can ."] * 10, ["yes we <unk>"] * 8 + ["ask mr."] * 2],
    ],
)
def test_select_tokenizer_ignores_rare_attached_punctuation(texts):
    assert select_tokenizer(None, texts).signature == "none"


def test_score_tokenizes_raw_output_against_tokenized_references():
    assert score(["Yes, we can do it."], ["Yes , we can do it ."], ["bleu"])["bleu"].score == pytest.approx(
        100
    )


@pytest.mark.parametrize("loop", ["กาก" * 4, "你好吗" * 4])
@pytest.mark.parametrize(("line_count", "loop_count"), [(10, 3), (2500, 1)])
@pytest.mark.parametrize(("reference", "name"), [("We like cats.", "13a"), ("we like cats .", "none")])
def test_score_splits_minority_of_unspaced_lines_by_character(loop, line_count, loop_count, reference, name):
    references = [reference] * line_count
    hypotheses = references[: -loop_count - 1] + [loop] * loop_count + references[:1]
    length = score(hypotheses, references, ["length"])["length"]
    assert length.score == pytest.approx(4 + (12 - 4) * loop_count / line_count)
    assert f"tok:{name}+char|" in length.signature


@pytest.mark.parametrize("hypothesis", ["yes, we can.", "我我我我 我我我我 我我我我"])
def test_tokenizer_from_references_ignores_the_output(hypothesis):
    settings = Settings(tokenizer_from_references=True)
    assert score([hypothesis], ["yes , we can ."], ["length"], settings=settings)["length"].score == 3
