import re

import pytest

from divgen_fairseq.adapters.scorers import RepeatScorer, ScorerConfig
from tests.support.commands import TINY_TRANSFORMER
from tests.support.divgen import compute_scores, run_divgen, write_lines

PIECES = ["▁the ▁cat s ▁sat ▁on ▁mat s", "▁cat s ▁like ▁cat nip", "▁the ▁dog ▁sat", "▁dog s ▁like ▁the ▁mat"]
# The same text in each subword scheme, keyed by the value of --post-process.
SCHEMES = {
    "sentencepiece": PIECES,
    "subword_nmt": [re.sub(" (?!▁)", "@@ ", line).replace("▁", "") for line in PIECES],
}


def parse_printed_scores(result):
    last_line = result.stdout.splitlines()[-1]
    return {name: float(value) for name, value in re.findall(r"([\w-]+) = ([\d.]+)", last_line)}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_scorer_is_invariant_to_post_processing(commands, tmp_path, scheme):
    for side in ("src", "tgt"):
        write_lines(tmp_path / f"text.{side}", SCHEMES[scheme] * 4)
    split_flags = [
        argument for split in ("train", "valid", "test") for argument in (f"--{split}pref", tmp_path / "text")
    ]
    commands.run("preprocess", "-s src -t tgt --destdir", tmp_path / "data", *split_flags)
    commands.train(
        tmp_path / "data",
        tmp_path,
        "--arch transformer",
        TINY_TRANSFORMER,
        "--max-update 20 --no-save-optimizer-state --disable-validation",
    )
    subword_result, merged_result = (
        commands.generate(
            tmp_path / "data", tmp_path / "checkpoint_last.pt", "--scoring divgen --min-len 8", flag
        )
        for flag in ("", f"--post-process {scheme}")
    )
    assert subword_result.get_column("H") != merged_result.get_column("H")
    assert parse_printed_scores(subword_result) == parse_printed_scores(merged_result)
    assert list(parse_printed_scores(subword_result)) == ["bleu", "repeat", "dist-1", "dist-2", "length"]
    assert parse_printed_scores(subword_result)["repeat"] > 0
    for result in (subword_result, merged_result):
        (tmp_path / "log").write_text(result.stdout, encoding="utf-8")
        assert compute_scores(tmp_path / "log", "-m", *parse_printed_scores(result)) == pytest.approx(
            parse_printed_scores(result), abs=5e-5
        )


@pytest.mark.parametrize(
    ("scorer", "metrics"), [("repeat", "repeat length"), ("distinct", "dist-1 dist-2 length")]
)
def test_scorer_equals_divgen_score_on_n_best_log(
    commands, joined_data, stock_checkpoint, tmp_path, scorer, metrics
):
    flags = f"--scoring {scorer} --scoring-tokenize char --scoring-lowercase --nbest 2"
    result = commands.generate(joined_data, stock_checkpoint, flags)
    (tmp_path / "log").write_text(result.output, encoding="utf-8")
    expected = compute_scores(tmp_path / "log", "--tokenize char --lowercase -m", metrics)
    assert parse_printed_scores(result) == pytest.approx(expected, abs=5e-5)
    assert "case:lc|tok:char" in result.stdout


def test_scorer_rejects_unknown_tokenizer_before_decoding(commands, joined_data, stock_checkpoint):
    flags = "--scoring divgen --scoring-tokenize moses"
    result = commands.generate(joined_data, stock_checkpoint, flags, check=False)
    result.assert_fails_with("--scoring-tokenize", "moses", "13a")
    assert result.get_column("H") == []


def test_score_reads_real_interactive_log(commands, joined_data, stock_checkpoint, toy_text, tmp_path):
    arguments = (
        "interactive",
        joined_data,
        "--path",
        stock_checkpoint,
        "--cpu --beam 2 --nbest 2 --max-len-b 12",
    )
    result = commands.run(*arguments, stdin=(toy_text / "test.src").read_text())
    (tmp_path / "log").write_text(result.output, encoding="utf-8")
    plain_text_path = write_lines(tmp_path / "plain", result.get_column("D"))
    reference_flags = ("--ref", toy_text / "test.tgt")
    log_scores = compute_scores(tmp_path / "log", *reference_flags)
    for name in ("nbest-dist-1", "nbest-dist-2", "self-bleu"):  # plain text has no n-best lists
        del log_scores[name]
    assert log_scores == compute_scores(plain_text_path, *reference_flags)
    startup_messages = result.stderr.partition("Type the input")[0]
    (tmp_path / "log").write_text(startup_messages + result.stdout.partition("S-5\t")[0], encoding="utf-8")
    run_divgen("score", tmp_path / "log", check=False).assert_fails_with("truncated")


@pytest.mark.parametrize(
    ("hypothesis", "reference", "signature"),
    [
        ("I like cats cats, cats.", "I like cats.", "tok:13a"),
        ("cat ##s cat ##s cat ##s", "cat ##s", "tok:none|merge:wordpiece"),
        ("c ats Ġcats Ġcats", "a Ġc ats", "tok:none|merge:byte-level"),
    ],
)
def test_scorer_tokenizes_as_divgen_score_does(hypothesis, reference, signature):
    scorer = RepeatScorer(ScorerConfig())
    scorer.add_string(reference, hypothesis)
    assert scorer.score() == 2
    assert signature in scorer.result_string()
