"""Runs recipes with `stub_command.py` in place of fairseq and divgen, to test only their orchestration."""

import json
import sys
from pathlib import Path

from tests.support.commands import split_arguments
from tests.support.recipe_process import RecipeProcess
from tests.support.recipes import EXAMPLES, build_environment, run_bash, write_script

# Four runs: the baseline, the control, RRM and Euclidean RRM.
TINY_PRESET = """
needs_gpu = false
gigabytes_per_run = 0
averaged_epochs = 1
seeds = [1]
baseline_seeds = [1]
other_seeds = [1]
alphas = [0.3]
repeat_controls = [1]
combined_length_penalties = [1.7]
"""


class StubbedRecipes:
    """Writes the stubs, a corpus `text` and the IWSLT14 preset `tiny.toml` to `directory`, and runs there."""

    def __init__(self, directory):
        self.directory, self._log_path = directory, directory / "calls.jsonl"
        self._log_path.touch()
        self.write_preset()
        stub_command = f'exec "{sys.executable}" -S "{Path(__file__).with_name("stub_command.py")}"'
        for name in ("fairseq-train", "fairseq-generate", "divgen"):
            write_script(directory / "bin" / name, f'{stub_command} {name} "$@"')
        torch_stub = 'if [[ $2 == "import torch"* ]]; then echo "gpus: ${STUB_GPU_COUNT:-0}"; exit; fi'
        write_script(directory / "bin/python", f'{torch_stub}\nexec "{sys.executable}" "$@"')
        for name in ("uv", "java"):
            write_script(directory / "bin" / name, "")
        (directory / "text").mkdir()
        for name in ("train.de", "train.en", "valid.de", "valid.en", "test.de", "test.en"):
            (directory / "text" / name).write_text(f"{name}\n")

    def write_preset(self, **values):
        lines = [line for line in TINY_PRESET.splitlines() if line.split(" ")[0] not in values]
        lines += [f"{key} = {json.dumps(value)}" for key, value in values.items()]
        (self.directory / "tiny.toml").write_text("\n".join(lines))

    def start(self, flags="", **variables):
        arguments = split_arguments("--size tiny.toml --data text --out out", flags)
        environment = self._build_environment(variables)
        return RecipeProcess("iwslt14/run.sh", *arguments, cwd=self.directory, environment=environment)

    def run(self, flags="", **variables):
        with self.start(flags, **variables) as process:
            return process.get_result()

    def run_script(self, command, **variables):
        """Run `bash examples/COMMAND`, which takes `directory` for its virtual environment."""
        script, *arguments = split_arguments(command)
        variables = self._build_environment(variables | {"UV_PROJECT_ENVIRONMENT": str(self.directory)})
        return run_bash(EXAMPLES / script, *arguments, cwd=self.directory, **variables)

    def _build_environment(self, variables):
        return build_environment(self.directory / "bin", STUB_LOG=str(self._log_path), **variables)

    def list_calls(self, text=""):
        """Return the records of the calls whose command line contains `text`, in order."""
        records = map(json.loads, self._log_path.read_text().split("\n")[:-1])
        return [record for record in records if text in " ".join(record["command"])]

    def wait_for_calls(self, process, text, count=1):
        process.wait_until(lambda _: len(self.list_calls(text)) >= count)
        return self.list_calls(text)

    def release_blocked_calls(self):
        Path(f"{self._log_path}.release").touch()
