"""The HTML report, rendered in Chromium."""

import shutil

import pytest
from sacrebleu import sentence_chrf

from tests.support.divgen import run_divgen, run_divgen_json, write_lines


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright to drive Chromium")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def open_report(browser, tmp_path_factory):
    def open_report(*arguments):
        path = tmp_path_factory.mktemp("page") / "page.html"
        run_divgen(*arguments, "--html", path)
        page, events = browser.new_page(), []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto(path.as_uri())
        assert events == [path.as_uri()], "the page must load nothing else, and raise no error"
        return page

    return open_report


@pytest.fixture(scope="module")
def page(open_report, compare_arguments):
    return open_report(*compare_arguments)


def test_html_report_escapes_markup_in_names_and_words(page, markup_words):
    assert page.title() == "base, @new<i>: divgen compare"
    assert page.locator("script, i, td b, mark *, bdi *").count() == 0
    assert set(markup_words) <= set(page.locator("td").all_inner_texts())
    assert set(markup_words) <= set(page.locator("mark").all_inner_texts())


def test_html_report_matches_json_values(page, compare_arguments):
    new = run_divgen_json(*compare_arguments)["metrics"]["bleu"]["systems"]["@new<i>"]
    assert f"[{new['low']:+.2f}, {new['high']:+.2f}]" in page.locator("td").all_inner_texts()


def test_html_report_highlights_repeats_in_adjacent_columns(page):
    base, new = page.locator("article").first.locator(".outputs > div").all()
    assert base.locator("mark").all_inner_texts() == ["<b>bold</b>"] * 2
    assert new.locator("mark").all_inner_texts() == ["here"] * 8
    assert base.bounding_box()["y"] == new.bounding_box()["y"]


def test_html_report_omits_duplicate_examples(page):
    for section in page.locator(".examples").all():
        sentences = section.locator(".outputs").all_inner_texts()
        assert len(set(sentences)) == len(sentences) > 0


def test_html_report_ranks_lines_by_chrf_loss_and_counts_changed_lines(open_report, tmp_path):
    references = ["a white pill and a blue pill", "four hundred , five hundred", "no , no", "thanks", "yes"]
    baseline = [*references[:3], "thanks thanks", "yes"]
    outputs = ["a white pill and a blue", "four <img src=x>", "no , no", "thanks", "yes"]
    page = open_report(
        "compare",
        f"base={write_lines(tmp_path / 'base', baseline)}",
        f"new={write_lines(tmp_path / 'new', outputs)}",
        f"copy={write_lines(tmp_path / 'copy', baseline)}",
        *("--ref", write_lines(tmp_path / "ref", references), "--tokenize none"),
    )
    assert page.locator("section", has_text="Lines changed from base").locator("td").all_inner_texts() == [
        *("new", "3 (60.0%)", "2 (40.0%)", "1 (20.0%)"),
        *("copy", "0 (0.0%)", "0 (0.0%)", "0 (0.0%)"),
    ]
    section = page.locator(".examples", has_text="sentence chrF of new")
    assert section.locator("h3").all_inner_texts() == ["Line 2", "Line 1"]
    expected = sentence_chrf(outputs[1], [references[1]]).score
    assert section.locator("article").first.locator(".chrf").all_inner_texts() == [
        "chrF 100.0",
        f"chrF {expected:.1f} ({expected - 100:+.1f})",
        "chrF 100.0 (+0.0)",
    ]
    assert outputs[1] in section.inner_text() and page.locator("img").count() == 0
    assert page.locator(".examples", has_text="sentence chrF of copy").locator("article").count() == 0


def test_html_report_plots_better_system_at_upper_left(page):
    assert page.locator("figure h2").all_inner_texts() == [
        "Quality against repetition",
        "Repeat by length",
        "Word frequency",
    ]
    trade_off, by_length, frequency = page.locator("svg").all()
    base, new = (circle.bounding_box() for circle in trade_off.locator("circle").all())
    assert new["x"] < base["x"] and new["y"] < base["y"]
    assert trade_off.locator(".error-bar").count() == 4
    assert by_length.locator("polyline").count() == 2
    assert frequency.locator(".reference polyline").count() == 1


@pytest.mark.parametrize("width", [360, 1280])
def test_html_report_has_no_overflow_at_any_viewport_width(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    count_overflowing_series = """[...document.querySelectorAll("svg g")].filter(series => {
        const box = series.getBBox(), viewBox = series.ownerSVGElement.viewBox.baseVal;
        return box.x < 0 || box.y < 0
            || box.x + box.width > viewBox.width || box.y + box.height > viewBox.height;
    }).length"""
    assert page.evaluate(count_overflowing_series) == 0


def test_html_report_renders_empty_output_without_references(open_report, tmp_path):
    repetitive_path, empty_path = (
        write_lines(tmp_path / "loops", ["no no no"] * 12),
        write_lines(tmp_path / "empty", [""] * 12),
    )
    page = open_report("compare", repetitive_path, empty_path)
    assert page.locator("figure h2").all_inner_texts() == ["Diversity against repetition", "Word frequency"]
    assert page.locator("article").first.locator("mark").count() == 2
    assert "12 (100.0%)" in page.locator("td").all_inner_texts()
    assert "chrF" not in page.inner_text("body")
    assert "compares these files, not the methods" in page.inner_text("body")
