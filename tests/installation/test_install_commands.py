"""Executes the manual's installation commands in new environments outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest
from packaging.version import Version

from tests.support import toy_corpus
from tests.support.commands import SCRIPTS, TINY_TRANSFORMER
from tests.support.manual import ROOT, list_code_blocks

pytestmark = pytest.mark.installation

PIP_COMMAND, UV_COMMAND, SCORING_COMMAND = (
    line
    for block in list_code_blocks(ROOT / "docs/install.md")
    for line in block.code.splitlines()
    if "$source" in line
)
PACKAGED_DIRECTORIES = ("divgen_fairseq", "divgen_fairseq_compat")
PACKAGED_FILES = ("pyproject.toml", "setup.py", "divgen_fairseq_compat.pth", "README.md", "LICENSE")


def run_bash(script, cwd, **variables):
    environment = {**os.environ, "PIP_COMPILE": "0", "CFLAGS": "-O2 -g0", "CXXFLAGS": "-O2 -g0"}
    environment.pop("CUDA_HOME", None)
    environment.update({name: str(value) for name, value in variables.items()})
    result = subprocess.run(["bash", "-ec", script], cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, f"{script}\n{result.stdout[-2000:]}\n{result.stderr[-4000:]}"
    return result.stdout


@pytest.fixture(scope="module")
def source_urls(tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    for name in PACKAGED_DIRECTORIES:
        shutil.copytree(ROOT / name, repository / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in PACKAGED_FILES:
        shutil.copy(ROOT / name, repository)
    run_bash(
        "git init -q; git add .; git -c user.name=test -c user.email=test@example.com commit -qm test;"
        '"$python" -m pip wheel --no-deps .',
        repository,
        python=sys.executable,
    )
    (wheel,) = repository.glob("*.whl")
    return {"wheel": wheel.as_uri(), "git": f"git+{repository.as_uri()}"}


@pytest.fixture(scope="module")
def fairseq_wheel_directory(tmp_path_factory):
    """fairseq is compiled once, by pip's isolated build, for all environments."""
    directory = tmp_path_factory.mktemp("fairseq_wheel")
    requirement = f"fairseq-fixed=={version('fairseq-fixed')}"
    run_bash(f'"$python" -m pip wheel --no-deps {requirement}', directory, python=sys.executable)
    return directory


@pytest.fixture
def run_in_environment(tmp_path):
    """Runs bash in a new, activated environment, where only uv comes from the checkout's environment."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    (tmp_path / "venv/bin/uv").symlink_to(SCRIPTS / "uv")
    path = os.pathsep.join(entry for entry in os.get_exec_path() if entry != str(SCRIPTS))
    yield lambda script, **variables: run_bash(
        f"source venv/bin/activate\n{script}", tmp_path, PATH=path, **variables
    )
    shutil.rmtree(tmp_path / "venv")  # several GB


def list_versions(run_in_environment):
    packages = json.loads(run_in_environment("pip list --format json"))
    return {package["name"].lower().replace("_", "-"): Version(package["version"]) for package in packages}


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("command", [PIP_COMMAND, UV_COMMAND], ids=["pip", "uv"])
def test_install_trains_and_decodes_with_fairseq_extra(
    run_in_environment, source_urls, fairseq_wheel_directory, tmp_path, command, source
):
    links = {"PIP_FIND_LINKS": fairseq_wheel_directory, "UV_FIND_LINKS": fairseq_wheel_directory}
    run_in_environment(command, source=source_urls[source], **links)
    versions = list_versions(run_in_environment)
    assert versions["torch"] >= Version(Version(version("torch")).public)
    if command == UV_COMMAND:
        assert versions["hydra-core"] >= Version(version("hydra-core"))

    toy_corpus.write_text(tmp_path)
    output = run_in_environment(
        f"""
        fairseq-preprocess -s src -t tgt --trainpref train --validpref valid --testpref test
        fairseq-train data-bin --user-dir "$(divgen path)" --arch rrm_transformer {TINY_TRANSFORMER} \\
            --criterion rrm_cross_entropy --optimizer fused_adam --lr 0.01 --batch-size 16 --max-update 2
        fairseq-generate data-bin --user-dir "$(divgen path)" --path checkpoints/checkpoint_last.pt \\
            --task divgen_translation --repeat-control 1 --max-len-b 8 --cpu > test.log
        divgen compare a=test.log b=test.log --html report.html
        grep -c ^H- test.log
        """
    )
    assert int(output.splitlines()[-1]) == len((tmp_path / "test.src").read_text().splitlines())


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install_scores_without_torch_when_extra_is_omitted(run_in_environment, source_urls, source):
    run_in_environment(SCORING_COMMAND, source=source_urls[source])
    assert not {"torch", "fairseq-fixed"} & set(list_versions(run_in_environment))
    output = run_in_environment("echo a a b | divgen score - --metrics dist-1 --json")
    assert json.loads(output)["dist-1"]["score"] == pytest.approx(200 / 3)
