import io

import pytest

from divgen_fairseq.progress import track_progress


@pytest.mark.parametrize(
    ("is_terminal", "delay", "expects_bar"), [(True, 0, True), (True, 60, False), (False, 0, False)]
)
def test_track_progress_shows_bar_only_after_delay_on_terminal(monkeypatch, is_terminal, delay, expects_bar):
    stderr = type("Stream", (io.StringIO,), {"isatty": lambda self: is_terminal})()
    monkeypatch.setattr("sys.stderr", stderr)
    monkeypatch.setattr("divgen_fairseq.progress._DELAY_SECONDS", delay)
    assert list(track_progress(range(10), "counting")) == list(range(10))
    assert ("counting" in stderr.getvalue()) == expects_bar
