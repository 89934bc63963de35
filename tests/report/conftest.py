import pytest

from tests.support.divgen import write_lines


@pytest.fixture(scope="session")
def markup_words():
    """Words that are syntax in HTML, Markdown, LaTeX or a spreadsheet."""
    return [
        "<b>bold</b>",
        "<script>document.title=1</script>",
        "&amp;",
        "a|b",
        "=1+1",
        r"\bf{%_$#}",
        "[x](y)",
    ]


@pytest.fixture(scope="session")
def compare_arguments(tmp_path_factory, markup_words):
    """A comparison in which the baseline repeats `markup_words`, and the other system's name has markup."""
    directory = tmp_path_factory.mktemp("report")
    references = [f"{markup_words[i % len(markup_words)]} is {'very ' * (i % 5)}here" for i in range(42)]
    repetitive_lines = [f"{line.split()[0]} {line.split()[0]} {line}" for line in references]
    for seed in (0, 1):
        write_lines(directory / f"base{seed}", repetitive_lines[: 42 - seed] + references[42 - seed :])
        write_lines(directory / f"new{seed}", ["here " * (seed + 9), *references[1:]])
    return [
        f"compare 'base={directory}/base?' '@new<i>={directory}/new?'",
        *("--ref", write_lines(directory / "ref", references), "--source", directory / "ref"),
        "--tokenize none",
    ]
