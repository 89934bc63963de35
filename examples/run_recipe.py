"""`python run_recipe.py RECIPE [OPTION...]` runs a recipe in the current environment.

A recipe is a module with `add_arguments(parser)`, `run_steps(workflow, settings)` and
`check_settings(settings)`, which returns the extras to install. Its top level imports no third-party package,
because `workflow/launch.sh` starts this script before they are installed.
"""

import contextlib
import importlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(1, str(ROOT))

from divgen_fairseq.errors import InputError, format_os_error  # noqa: E402
from workflow.preflight import check_resources, format_plan  # noqa: E402
from workflow.run_step import exit_on_error  # noqa: E402
from workflow.settings import parse_settings  # noqa: E402
from workflow.steps import LastStageReached, Workflow  # noqa: E402


def restart_in_synced_environment(extras: list[str]) -> None:
    """Install what is missing, with `extras`, and replace this process with the environment's Python."""
    command = ["bash", ROOT / "scripts/sync_environment.sh", ",".join(extras)]
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if process.returncode:
        sys.exit(process.returncode)
    bin_directory = process.stdout.strip()
    os.environ["PATH"] = bin_directory + os.pathsep + os.environ["PATH"]
    os.execv(f"{bin_directory}/python", [f"{bin_directory}/python", *sys.argv])


def main(name: str, *arguments: str) -> None:
    recipe = importlib.import_module(name if name == "quickstart" else f"{name}.sweep")
    settings = parse_settings(name, recipe, arguments)
    extras = recipe.check_settings(settings)
    if os.environ.pop("DIVGEN_SYNC_ENVIRONMENT", None):
        restart_in_synced_environment(extras)
    try:
        settings.out.mkdir(parents=True, exist_ok=True)
        os.chdir(settings.out)  # Steps use relative paths, because fairseq splits a path at each colon.
    except OSError as error:
        raise InputError(format_os_error(error, f"--out {settings.out}")) from None
    print(f"   working in {Path.cwd()}", file=sys.stderr)

    plan = Workflow(settings, is_dry_run=True)
    with contextlib.suppress(LastStageReached):
        recipe.run_steps(plan, settings)
    plan.directories.warn_about_outdated_results()
    if settings.dry_run:
        print(format_plan(list(plan.pending_steps.values()), settings))
        return
    check_resources(list(plan.pending_steps.values()), settings)
    with contextlib.suppress(LastStageReached):
        recipe.run_steps(Workflow(settings, is_dry_run=False), settings)
    plan.directories.warn_about_outdated_results()


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8", line_buffering=True)
    with exit_on_error():
        main(*sys.argv[1:])
