import shutil

import pytest
import torch
from fairseq.data import Dictionary, indexed_dataset

import divgen_fairseq_compat
from divgen_fairseq.adapters.split_decoder import SplitDecoder
from divgen_fairseq.metrics import score
from tests.support.commands import PLUGIN
from tests.support.divgen import run_divgen

SHORT_SEARCH = "--cpu --beam 1 --max-len-b 2 --lines 3"


@pytest.fixture
def run_tune(joined_data, stock_checkpoint, tmp_path, monkeypatch):
    """Runs the command in `tmp_path`, on copies named checkpoint.pt and data."""
    shutil.copy(stock_checkpoint, tmp_path / "checkpoint.pt")
    shutil.copytree(joined_data, tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    return lambda *flags, **options: run_divgen("tune checkpoint.pt data", *flags, **options)


@pytest.fixture
def decoded_flags(monkeypatch):
    """Records the flags of each decode, and returns the references instead of running the model."""
    calls = []

    def decode_lines(self, flags):
        calls.append(flags)
        return self.references

    monkeypatch.setattr(SplitDecoder, "decode_lines", decode_lines)
    return calls


def test_tune_prints_flags_that_reproduce_scores(run_tune, commands, joined_data, stock_checkpoint, tmp_path):
    lines = run_tune("--beam 2 --max-len-b 12 --cpu --tolerance 100 --user-dir", PLUGIN).stdout.splitlines()
    for label, (summary, flags) in {"Best baseline": lines[-4:-2], "Winner": lines[-2:]}.items():
        generated = commands.generate(joined_data, stock_checkpoint, "--gen-subset valid", flags)
        scores = score(generated.get_column("H"), generated.get_column("T"), ["bleu", "repeat", "length"])
        expected = ", ".join(f"{name} {result.score:.2f}" for name, result in scores.items())
        assert summary == f"{label} on 16 valid lines: {expected}"
    decode_count = lines.index("") - 1
    assert 5 <= decode_count <= 10
    assert (tmp_path / "tune_decoding.html").read_text().count("<circle") == decode_count


def test_tune_resumes_after_interruption(run_tune, decoded_flags, monkeypatch):
    expected = run_tune(SHORT_SEARCH, "--cache-dir other").stdout
    expected_flags, decode_lines = decoded_flags.copy(), SplitDecoder.decode_lines
    decoded_flags.clear()

    def interrupt_fourth_decode(self, flags):
        if len(decoded_flags) == 3:
            raise KeyboardInterrupt
        return decode_lines(self, flags)

    with monkeypatch.context() as patch:
        patch.setattr(SplitDecoder, "decode_lines", interrupt_fourth_decode)
        interrupted = run_tune(SHORT_SEARCH, check=False)
    assert interrupted.returncode == 130 and interrupted.stdout.splitlines() == expected.splitlines()[:4]
    resumed = run_tune(SHORT_SEARCH).stdout
    assert resumed.count("(cached)") == 3 and resumed.replace("  (cached)", "") == expected
    assert decoded_flags == expected_flags


def test_tune_reuses_scores_only_for_unchanged_inputs(run_tune, decoded_flags, tmp_path, monkeypatch):
    def is_cache_used(flags=""):
        return "(cached)" in run_tune(SHORT_SEARCH, flags).stdout

    source_path = tmp_path / "code/module.py"
    source_path.parent.mkdir()
    source_path.write_text("x = 1")
    monkeypatch.setattr(divgen_fairseq_compat, "__path__", [*divgen_fairseq_compat.__path__, "code"])
    assert not is_cache_used()
    assert is_cache_used("--tolerance 1")
    for flags in ("--beam 2", "--lines 4", "--split train", "--tokenize char"):
        assert not is_cache_used(flags), flags

    source_path.write_text("x = 2")
    assert not is_cache_used()

    checkpoint = torch.load("checkpoint.pt", weights_only=False)
    checkpoint["model"]["decoder.layers.0.fc1.bias"] += 1
    torch.save(checkpoint, "checkpoint.pt")
    assert not is_cache_used()

    for path in (tmp_path / "data").glob("valid.*"):
        shutil.copy(path.with_name(path.name.replace("valid", "train")), path)
    assert not is_cache_used()

    for path in (tmp_path / "tune_decoding.cache").iterdir():
        path.write_text('{"bleu": ')
    assert not is_cache_used()


def test_tune_skips_lines_longer_than_model_limit(run_tune, decoded_flags):
    result = run_tune("--cpu --max-source-positions 6")
    skipped_count = int(result.stderr.split("skipping ")[1].split()[0])
    assert f"on {16 - skipped_count} valid lines" in result.stdout


def test_split_decoder_omits_padding_from_references_with_buckets(joined_data, stock_checkpoint, toy_text):
    flags = ["--task", "divgen_translation", "--cpu", "--num-batch-buckets", "1"]
    decoder = SplitDecoder(str(stock_checkpoint), str(joined_data), "valid", 16, flags)
    assert sorted(decoder.references) == sorted((toy_text / "valid.tgt").read_text().splitlines())


def test_tune_rejects_split_with_only_empty_references(run_tune):
    builder = indexed_dataset.make_builder("data/valid.src-tgt.tgt.bin", "mmap")
    for _ in range(16):
        builder.add_item(torch.tensor([Dictionary().eos()]))
    builder.finalize("data/valid.src-tgt.tgt.idx")
    run_tune(SHORT_SEARCH, check=False).assert_fails_with("references", "are empty")


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        ("--split dev", "dev split"),
        ("--tokenize nope", "nope"),
        ("--tolerance nan", "--tolerance"),
        ("--repeat-control 1", "--repeat-control"),
        ("--lm-path=lm.pt", "--lm-path"),
        ("--beem 4", "--beem"),
        ("--beam 0", "--beam"),
        ("--max-tokens 2", "--max-tokens"),
        ("--required-batch-size-multiple 0", "--required-batch-size-multiple"),
        ("--post-process bpe", "--post-process bpe"),
        ("--cache-dir checkpoint.pt", "--cache-dir"),
        ("--out checkpoint.pt", "one of the inputs"),
    ],
)
def test_tune_rejects_bad_input_without_writing_page(run_tune, tmp_path, flags, expected_text):
    run_tune(flags, check=False).assert_fails_with(expected_text)
    assert not list(tmp_path.glob("*.html"))


def test_tune_replaces_only_own_page_without_overwrite(run_tune, decoded_flags, tmp_path):
    page_path = tmp_path / "tune_decoding.html"
    page_path.write_text("notes")
    run_tune(SHORT_SEARCH, check=False).assert_fails_with(page_path.name, "--overwrite")
    assert page_path.read_text() == "notes"
    run_tune(SHORT_SEARCH, "--overwrite")
    assert "on 3 valid lines" in page_path.read_text()
    run_tune(SHORT_SEARCH, "--lines 2")
    assert "on 2 valid lines" in page_path.read_text()
