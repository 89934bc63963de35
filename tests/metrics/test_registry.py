import pickle
import sys

import pytest

from divgen_fairseq import metrics
from divgen_fairseq.metrics.errors import OptionError, rename_flags
from divgen_fairseq.metrics.registry import (
    METRICS,
    Metric,
    import_metric_modules,
    list_metrics,
    register_metric,
)
from tests.support.contributing import read_example
from tests.support.divgen import run_divgen, run_divgen_json, write_lines

EXAMPLE = read_example("A metric")


@pytest.fixture
def example_metric(tmp_path, monkeypatch):
    """Add the example as a module of `divgen_fairseq.metrics`, and write a test set."""
    (tmp_path / "short_rate.py").write_text(EXAMPLE, encoding="utf-8")
    monkeypatch.setattr(metrics, "__path__", [*metrics.__path__, str(tmp_path)])
    monkeypatch.chdir(tmp_path)
    references = [f"word {index}" for index in range(20)]
    write_lines(tmp_path / "ref", references)
    write_lines(tmp_path / "baseline", ["word"] * 15 + references[15:])
    write_lines(tmp_path / "candidate", ["word"] * 5 + references[5:])
    import_metric_modules()
    yield
    del METRICS["short-rate"], sys.modules["divgen_fairseq.metrics.short_rate"], metrics.short_rate


def test_score_reports_metric_from_new_module(example_metric):
    results = run_divgen_json("score baseline --ref ref")
    assert list(results)[-2:] == ["length", "short-rate"]
    assert results["short-rate"] == {
        "score": 75,
        "signature": "short-rate|nrefs:1|case:mixed|tok:none|divgen:1",
        "details": {"short": 15, "lines": 20},
        "warnings": [],
    }
    run_divgen("score baseline -m short-rate", check=False).assert_fails_with("short-rate", "--ref")


def test_compare_tests_significance_of_metric_from_new_module(example_metric):
    report = run_divgen_json("compare baseline candidate --ref ref -m short-rate")
    result = report["metrics"]["short-rate"]["systems"]["candidate"]
    assert (result["mean"], result["difference"], result["significant"]) == (25, -50, True)
    assert result["low"] < -50 < result["high"] < 0


@pytest.mark.parametrize("command", ["score", "compare"])
def test_help_lists_metric_from_new_module(example_metric, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "1000")
    assert "meteor, length, short-rate; or all" in run_divgen(command, "--help").stdout


def test_list_metrics_keeps_output_order():
    expected = [
        *("repeat", "repeat-missing", "repeat-content", "loops"),
        *(
            f"{name}-{order}"
            for name in ("repeat-sentence", "repeat-dialog", "dist")
            for order in range(1, 6)
        ),
        *("ead", "f1", "bleu", "bleu-1", "bleu-2", "chrf", "meteor", "length"),
    ]
    assert [metric.name for metric in list_metrics() if metric.name in expected] == expected


@pytest.mark.parametrize("name", ["bleu", "all", "ROUGE", "a,b", "a b", ""])
def test_register_metric_rejects_duplicate_or_unparsable_name(name):
    with pytest.raises(ValueError, match=f"metric name {name!r}"):
        register_metric(Metric(name, METRICS["length"].compute_statistics))


def test_rename_flags_changes_flag_but_not_value_in_message():
    with pytest.raises(OptionError) as error, rename_flags(metrics="--eval-metrics", tokenize="--other"):
        metrics.score(["a"], metrics=["--metrics{}"])
    assert str(error.value).startswith("--eval-metrics: there is no metric '--metrics{}'.")
    assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)
