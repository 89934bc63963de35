"""Repeat control on a German-English model that was trained on TED talks."""

import pytest
from fairseq.models import BaseFairseqModel

from divgen_fairseq.fileio.text import read_lines
from divgen_fairseq.metrics import score

CORRECT_REPEATS = {
    "es ist sehr , sehr , sehr wichtig .": "it &apos;s very , very , very important .",
    "ich liebe dich . ich liebe dich . ich liebe dich .": "i love you . i love you . i love you .",
    "nein , nein , nein , nein , nein , nein .": "no , no , no , no , no .",
    "die pin lautet 7 7 7 7 .": "the pin is 7 7 7 7 .",
    "das auto ist rot , der wagen ist blau .": "the car is red , the car is blue .",
    "aber eine weiße pille ist nicht so gut wie eine blaue pille .": (
        "but a white pill is not as good as a blue pill ."
    ),
    "zweihundert , dreihundert , vierhundert , fünfhundert menschen .": (
        "two hundred , three hundred , four hundred , five hundred people ."
    ),
    "ein kleiner hund , eine kleine katze , ein kleines pferd und zwei kleine vögel .": (
        "a little dog , a little cat , a little horse and two little birds ."
    ),
    "wir müssen lernen , wir müssen arbeiten und wir müssen kämpfen .": (
        "we need to learn , we need to work , and we need to fight ."
    ),
}
SINGLE_WORDS = ["danke", "wasser", "nichts", "oft", "nacht", "foto", "studie", "modernen", "kompliziert"]
DIGIT_LOOP = "kontonummer 0000000000000000"


@pytest.fixture(scope="module")
def translate(real_data):
    """Return a function that translates sources at a strength of repeat control, in fp32."""
    directory = real_data / "model"
    model = BaseFairseqModel.from_pretrained(
        str(directory),
        "checkpoint.pt",
        bpe="sentencepiece",
        sentencepiece_model=str(directory / "sentencepiece.model"),
        repeat_control=1,
    ).eval()
    return lambda sources, strength: model.translate(
        list(sources), beam=5, lenpen=1.7, repeat_control=strength
    )


def test_repeat_control_keeps_correct_repeats(translate):
    assert translate(CORRECT_REPEATS, 1) == translate(CORRECT_REPEATS, 0) == list(CORRECT_REPEATS.values())


def test_repeat_control_removes_repeats_when_source_is_one_word(translate):
    baseline_lines, lines = translate(SINGLE_WORDS, 0), translate(SINGLE_WORDS, 1)
    assert (baseline_lines[:2], lines[:2]) == (["thank you .", "water water ."], ["thank you .", "water ."])
    assert [line for line in lines if len(set(line.split())) < len(line.split())] == []


def test_repeat_control_ends_loop_of_digits(translate):
    assert 16 <= translate([DIGIT_LOOP], 1)[0].count("0") < 40 < translate([DIGIT_LOOP], 0)[0].count("0")


def test_repeat_control_finishes_sentence_when_source_is_long(translate, real_data):
    source = " ".join(read_lines(real_data / "iwslt14/valid.de")[:7])
    assert translate([source], 1)[0].endswith(" .")


def test_repeat_control_reduces_repeats_at_equal_chrf_and_length(translate, real_data):
    sources, references = (
        read_lines(real_data / f"iwslt14/valid.{language}")[3::72] for language in ("de", "en")
    )
    baseline_scores, controlled_scores = (
        score(translate(sources, strength), references, ["repeat", "chrf", "length"]) for strength in (0, 1)
    )
    assert controlled_scores["repeat"].score < 0.7 * baseline_scores["repeat"].score
    assert controlled_scores["chrf"].score > baseline_scores["chrf"].score - 0.5
    assert controlled_scores["length"].score == pytest.approx(baseline_scores["length"].score, rel=0.06)
