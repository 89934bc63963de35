"""The optional fairseq dependency, and the errors for a missing or duplicate installation."""

import subprocess
import sys
from importlib.metadata import requires

from packaging.requirements import Requirement

from tests.support.commands import PLUGIN
from tests.support.divgen import write_lines


def list_requirements(extra):
    requirements = map(Requirement, requires("divgen-fairseq"))
    return {
        requirement.name
        for requirement in requirements
        if not requirement.marker or requirement.marker.evaluate({"extra": extra})
    }


def test_extras_exclude_fairseq_and_torch_except_fairseq_extra():
    assert list_requirements("fairseq") - list_requirements("") == {"fairseq-fixed", "torch"}
    for extra in ("", "test", "dev"):
        assert not list_requirements(extra) & {"fairseq", "fairseq-fixed", "torch"}


def run_without_fairseq(*arguments):
    command = [sys.executable, "-S", "-m", "divgen_fairseq", *arguments]  # -S hides all installed packages
    return subprocess.run(command, cwd=PLUGIN.parent, capture_output=True, text=True)


def test_export_prints_install_hint_without_fairseq(tmp_path):
    result = run_without_fairseq(
        "export", write_lines(tmp_path / "model.pt", []), "--out", tmp_path / "out.pt"
    )
    (message,) = result.stderr.splitlines()
    assert result.returncode == 1 and '".[fairseq]"' in message


def test_path_prints_plugin_directory_without_fairseq():
    result = run_without_fairseq("path")
    assert (result.returncode, result.stdout.strip()) == (0, str(PLUGIN)) and "no fairseq" in result.stderr


def write_dist_info(directory, *names):
    for name in names:
        (directory / f"{name}-0.12.dist-info").mkdir(parents=True)
        write_lines(directory / f"{name}-0.12.dist-info" / "METADATA", [f"Name: {name}", "Version: 0.12"])
    return directory


def test_generate_rejects_two_fairseq_distributions(commands, tmp_path):
    directory = write_dist_info(tmp_path, "fairseq", "fairseq_fixed")
    result = commands.run("generate", "data", env={"PYTHONPATH": str(directory)}, check=False)
    result.assert_fails_with("pip uninstall fairseq fairseq-fixed")
