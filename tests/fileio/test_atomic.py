import errno

import pytest

from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.atomic import atomic_write


def test_atomic_write_keeps_only_old_file_on_failure(tmp_path):
    output_path = tmp_path / "result"
    output_path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(output_path) as temporary_path:
        temporary_path.write_text("partial")
        raise KeyboardInterrupt
    assert output_path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [output_path]


def test_atomic_write_rejects_current_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="current directory"), atomic_write(".") as temporary_path:
        temporary_path.mkdir()


def test_atomic_write_follows_symbolic_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "new/result")
    with atomic_write(tmp_path / "link") as temporary_path:
        temporary_path.write_text("new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "new/result").read_text() == "new"


def test_atomic_write_rejects_replacing_non_empty_directory(tmp_path):
    with atomic_write(tmp_path / "out") as temporary_path:
        temporary_path.mkdir()
        (temporary_path / "existing").touch()
    with (
        pytest.raises(InputError, match=r"cannot write .*out: "),
        atomic_write(tmp_path / "out") as temporary_path,
    ):
        temporary_path.mkdir()
    assert (tmp_path / "out/existing").exists()


def test_atomic_write_reuses_stale_file_when_temporary_path_is_fixed(tmp_path):
    output_path, stale_path = tmp_path / "result", tmp_path / "result.tmp"
    stale_path.write_text("stale")
    with atomic_write(output_path, stale_path) as temporary_path:
        assert temporary_path == stale_path
        temporary_path.write_text("new")
    assert output_path.read_text() == "new"
    assert list(tmp_path.iterdir()) == [output_path]


def test_atomic_write_reports_any_os_error_when_temporary_path_is_fixed(tmp_path):
    with (
        pytest.raises(InputError, match=r"cannot write .*result: Input/output error.* Retry\.$"),
        atomic_write(tmp_path / "result", tmp_path / "result.tmp", error_hint="Retry.") as temporary_path,
    ):
        temporary_path.write_text("partial")
        raise OSError(errno.EIO, "Input/output error")
    assert not list(tmp_path.iterdir())
