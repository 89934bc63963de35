"""Helpers that run shell recipes. The fork server starts their fairseq commands, to save import time."""

import contextlib
import os
import shlex
import subprocess
import tempfile
import threading
import traceback
from pathlib import Path

from tests.support.commands import ENVIRONMENT, PLUGIN, SCRIPTS, CommandResult, split_arguments
from tests.support.divgen import run_divgen
from tests.support.recipe_process import RecipeProcess

EXAMPLES = PLUGIN.parent / "examples"
FORKED_COMMANDS = ("fairseq-train", "fairseq-generate", "divgen")
# The body of a bash function that writes its arguments to a directory, and waits there for the exit status.
FORWARDING_FUNCTION = """() {
    local job status
    if [[ "${FUNCNAME[0]} $*" =~ $EXCLUDE_PATTERN ]]; then command "${FUNCNAME[0]}" "$@"; return; fi
    job=$(mktemp -d "$JOB_DIRECTORY/job.XXXXXX")
    mkfifo "$job/status"
    printf '%s\\0' "$PWD" "${FUNCNAME[0]}" "$@" >"$job/arguments"
    echo "$job" >"$JOB_DIRECTORY/jobs"
    status=$(cat "$job/status")
    cat "$job/stderr" >&2
    cat "$job/stdout"
    return "$status"
}"""


def build_environment(*directories, **variables):
    """Return the environment of a recipe, with `directories` first on its PATH."""
    path = os.pathsep.join([*map(str, directories), str(SCRIPTS), os.environ["PATH"]])
    return os.environ | ENVIRONMENT | {"PATH": path} | variables


def run_bash(*arguments, cwd, **variables):
    process = subprocess.run(
        ["bash", *arguments], cwd=cwd, env=build_environment(**variables), capture_output=True, text=True
    )
    return CommandResult(process.returncode, process.stdout, process.stderr)


@contextlib.contextmanager
def forward_commands(names, handler, exclude_pattern="^$"):
    """Yield variables under which bash passes `names` to `handler(cwd, name, arguments) -> CommandResult`.

    Command lines that match the regular expression `exclude_pattern` are not forwarded.
    """
    with tempfile.TemporaryDirectory() as directory:
        os.mkfifo(Path(directory, "jobs"))
        with open(os.open(Path(directory, "jobs"), os.O_RDWR)) as jobs:
            server = threading.Thread(target=_serve_jobs, args=(handler, jobs))
            server.start()
            functions = {f"BASH_FUNC_{name}%%": FORWARDING_FUNCTION for name in names}
            try:
                yield {"JOB_DIRECTORY": directory, "EXCLUDE_PATTERN": exclude_pattern, **functions}
            finally:
                Path(directory, "jobs").write_text("\n")
                server.join()


def run_bash_with_forwarding(names, handler, *arguments, exclude_pattern, cwd):
    """Run bash under `forward_commands`."""
    with forward_commands(names, handler, exclude_pattern) as variables:
        return run_bash(*arguments, cwd=cwd, **variables)


def write_script(path, code):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{code}\n")
    path.chmod(0o755)


def run_recipe(commands, script, *arguments, cwd):
    """Run the recipe of `examples/SCRIPT` without installing it. `split_arguments` splits `arguments`."""

    def run_command(cwd, name, arguments):
        if arguments[0] in ("score", "compare"):
            arguments = [word for word in arguments if word != "meteor"]  # Java would take most of the time.
            with contextlib.chdir(cwd):
                return run_divgen(shlex.join(arguments), check=False)
        return commands.launch([[str(SCRIPTS / name), *arguments]], check=False, cwd=cwd)[0]

    with forward_commands(FORKED_COMMANDS, run_command) as variables:
        bin_directory = Path(variables["JOB_DIRECTORY"], "bin")
        for name in FORKED_COMMANDS:
            write_script(bin_directory / name, f'{name} "$@"')  # It calls the exported function.
        environment = build_environment(bin_directory, **variables)
        with RecipeProcess(script, *split_arguments(*arguments), cwd=cwd, environment=environment) as process:
            return process.get_result()


def _serve_jobs(handler, jobs):
    while line := jobs.readline().strip():
        job = Path(line)
        cwd, name, *arguments = (job / "arguments").read_text().split("\0")[:-1]
        try:
            result = handler(Path(cwd), name, arguments)
        except BaseException:  # The shell blocks until it receives an exit status.
            result = CommandResult(1, "", traceback.format_exc())
        (job / "stdout").write_text(result.stdout)
        (job / "stderr").write_text(result.stderr)
        (job / "status").write_text(str(result.returncode % 256))
