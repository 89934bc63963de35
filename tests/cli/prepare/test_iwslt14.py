import functools
import http.server
import threading

import pytest

from divgen_fairseq.cli.prepare.iwslt14 import describe_pair_counts
from divgen_fairseq.datasets.translation import iwslt14
from divgen_fairseq.fileio.text import read_lines
from tests.support.iwslt14 import TEST_SETS, write_archive


def build_archive_files():
    """Return an archive's files: 2 tagged, 2 borderline and 44 regular pairs, and 3 that cleaning drops."""
    pairs = [
        ("<url>http://example.org/1</url>",) * 2,
        ("<keywords>a, b</keywords>",) * 2,
        ("<talkid>1</talkid>",) * 2,
        ("<title>Über Katzen</title>", "<title>On Cats</title>"),
        ("<description>Das geht's, A & B.</description>", "<description>It's fine, A & B.</description>"),
        ("", "Nothing"),
        ("a b c d e", "a b c"),
        ("a b c", "a b"),
        ("w " * 176, "w " * 175),
        ("w " * 175, "w " * 175),
        *[(f"Satz {number} hier.", f"Sentence {number} here.") for number in range(5, 49)],
    ]
    files = {"README": "about"}
    for side, language in enumerate(("de", "en")):
        files[f"train.tags.de-en.{language}"] = "".join(f"{pair[side]}\n" for pair in pairs)
        for name in reversed(TEST_SETS):
            segment = f'<seg id="1"> {name[-4:]} {name[4]} it’s R&amp;D in the U.S. </seg>'
            files[f"IWSLT14.{name}.de-en.{language}.xml"] = f"<doc>\n<title>T</title>\n{segment}\n</doc>\n"
    return files


@pytest.fixture
def archive(tmp_path):
    return write_archive(tmp_path / "de-en.tgz", build_archive_files())


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    """Serve `tmp_path` over HTTP on localhost, and yield its URL."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_iwslt14_cleans_tokenizes_and_splits_archive(run_prepare, archive, tmp_path):
    result = run_prepare("iwslt14", archive)
    assert "NOT the standard counts" in result.stdout
    train, valid, test = (
        read_lines(tmp_path / f"out/text/{split}.en") for split in ("train", "valid", "test")
    )
    assert train[:4] == ["on cats", "it &apos;s fine , a &amp; b .", "a b", " ".join(["w"] * 175)]
    assert len(train) == 46
    assert valid == ["sentence 23 here .", "sentence 46 here ."]
    assert [line[:6] for line in test] == ["2010 d", "2012 .", "2010 t", "2011 t", "2012 t"]
    assert test[0] == "2010 d it &apos;s r &amp; amp ; d in the u.s ."
    assert read_lines(tmp_path / "out/text/train.de")[:2] == [
        "über katzen",
        "das geht &apos; s , a &amp; b .",
    ]
    assert read_lines(tmp_path / "out/bpe.codes")[0] == "#version: 0.2"


def test_describe_pair_counts_recognizes_standard_counts():
    assert describe_pair_counts({"train": 160_239, "valid": 7_283, "test": 6_750}).startswith(
        "These are the standard"
    )
    assert "NOT" in describe_pair_counts({"train": 160_238, "valid": 7_283, "test": 6_750})


def test_iwslt14_writes_same_files_for_url_and_local_path(run_prepare, archive, server_url, tmp_path):
    assert run_prepare("iwslt14", f"{server_url}/de-en.tgz").returncode == 0
    run_prepare("iwslt14", archive, out="local")
    for name in ("divgen.json", "train.de-en.de.bin"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "local" / name).read_bytes()


def test_iwslt14_reports_cause_when_url_is_missing_or_is_web_page(run_prepare, server_url):
    run_prepare("iwslt14", f"{server_url}/gone.tgz").assert_fails_with(
        "cannot download", "404", "pass its path"
    )
    run_prepare("iwslt14", f"{server_url}/").assert_fails_with(server_url, "web page")


@pytest.mark.parametrize("end_offset", [0, 300, -4])
def test_iwslt14_rejects_archive_when_truncated(run_prepare, archive, end_offset):
    archive.write_bytes(archive.read_bytes()[:end_offset])
    run_prepare("iwslt14", archive).assert_fails_with(archive, "truncated")


def test_iwslt14_reports_file_when_missing_or_misaligned(run_prepare, tmp_path):
    files = build_archive_files()
    files["train.tags.de-en.en"] += "One more.\n"
    run_prepare("iwslt14", write_archive(tmp_path / "a.tgz", files)).assert_fails_with(
        "train.tags.de-en.en has 52"
    )
    del files["IWSLT14.TED.tst2011.de-en.en.xml"]
    run_prepare("iwslt14", write_archive(tmp_path / "b.tgz", files)).assert_fails_with(
        "is missing IWSLT14.TED.tst2011.de-en.en.xml"
    )


def test_extract_archive_ignores_directories_in_member_names(tmp_path):
    output_directory = tmp_path / "a" / "b"
    output_directory.mkdir(parents=True)
    archive = write_archive(
        tmp_path / "de-en.tgz", {f"../../{name}": text for name, text in build_archive_files().items()}
    )
    iwslt14.extract_archive(archive, output_directory, "de-en.tgz")
    assert {path.parent for path in tmp_path.rglob("*") if path.is_file() and path != archive} == {
        output_directory
    }


def test_read_splits_reproduces_standard_test_set(real_data, tmp_path):
    files = build_archive_files() | {
        path.name: path.read_text("utf-8") for path in real_data.glob("iwslt14/raw/*.xml")
    }
    iwslt14.extract_archive(write_archive(tmp_path / "de-en.tgz", files), tmp_path, "de-en.tgz")
    expected = zip(*(read_lines(real_data / f"iwslt14/test.{side}") for side in ("de", "en")), strict=True)
    assert iwslt14.read_splits(tmp_path)["test"] == list(expected)
