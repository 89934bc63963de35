import os

import pytest

from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.overwrite import check_output_file, has_html_title


def check_output(path, *input_paths, overwrite=False):
    check_output_file(
        path,
        flag="--out",
        input_paths=input_paths,
        is_own_output=lambda existing: existing.read_text() == "own",
        overwrite=overwrite,
    )


@pytest.mark.parametrize("create_link", [os.symlink, os.link])
def test_check_output_file_rejects_own_output_when_linked_to_input(tmp_path, create_link):
    input_path, output_path = tmp_path / "input", tmp_path / "output"
    input_path.write_text("own")
    create_link(input_path, output_path)
    check_output(output_path, None, tmp_path / "missing")
    with pytest.raises(InputError, match=r"--out .*output is one of the inputs.*--overwrite"):
        check_output(output_path, input_path)
    check_output(output_path, input_path, overwrite=True)


def test_check_output_file_rejects_existing_file_unless_empty(tmp_path):
    path = tmp_path / "notes"
    check_output(path)
    check_output(os.devnull)
    path.touch()
    check_output(path)
    path.write_text("notes")
    with pytest.raises(InputError, match="not an output of this command"):
        check_output(path)
    check_output(path, overwrite=True)


def test_check_output_file_rejects_directory_despite_overwrite(tmp_path):
    with pytest.raises(InputError, match="is a directory"):
        check_output(tmp_path, overwrite=True)


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (b"\n<!DOCTYPE html>\n<title>a, b: report</title>", True),
        (b"<!DOCTYPE html><title>notes</title><svg><title>a: report</title>", False),
        (b"\x80PK<title>a: report</title>", False),
    ],
)
def test_has_html_title_matches_only_first_title_of_page(tmp_path, contents, expected):
    (tmp_path / "page").write_bytes(contents)
    assert has_html_title(tmp_path / "page", ": report") is expected
