import shutil
import sys

import pytest

from divgen_fairseq.errors import InputError
from divgen_fairseq.metrics import meteor, score
from tests.support.divgen import compute_scores


@pytest.fixture
def require_meteor():
    try:
        meteor.build_command()
    except InputError as error:
        pytest.skip(str(error))


def test_meteor_equals_reference_value_on_real_output(require_meteor, real_data):
    hypothesis_path, reference_path = (real_data / f"outputs/lstm.{side}.en" for side in ("hyp", "ref"))
    assert compute_scores(hypothesis_path, "--ref", reference_path, "--metrics meteor")[
        "meteor"
    ] == pytest.approx(28.045, abs=5e-4)


def test_meteor_stays_aligned_with_separators_and_empty_lines(require_meteor):
    def compute_meteor(hypotheses, *references):
        return score(hypotheses, references, ["meteor"])["meteor"].score

    lines = ["the cat ||| sat", "naïve\u2028café\rhere", "SCORE"]
    assert compute_meteor(lines, lines) == 100
    assert compute_meteor(lines, ["no"] * 3, lines) == 100
    assert compute_meteor(["", ""], ["the cat", ""]) == 0
    assert 0 < compute_meteor(["", *lines], ["the cat", *lines]) < 100


def test_meteor_rejects_overlong_line(require_meteor):
    with pytest.raises(InputError, match="has 100,000"):
        score(["a " * 100_000], ["a"], ["meteor"])


def test_meteor_names_package_if_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocoevalcap", None)
    with pytest.raises(InputError, match="pip install pycocoevalcap"):
        score(["a"], ["a"], ["meteor"])


def test_meteor_fails_without_java(require_meteor, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert shutil.which("java") is None
    with pytest.raises(InputError, match="needs Java"):
        score(["a"], ["a"], ["meteor"])
