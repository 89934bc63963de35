import contextlib
import importlib
import shlex

import pytest

from workflow.settings import parse_settings
from workflow.steps import LastStageReached, Workflow


@pytest.fixture
def plan_recipe(tmp_path, monkeypatch):
    """Return a function from "RECIPE OPTION..." to the remaining steps of that sweep in `tmp_path`."""
    monkeypatch.chdir(tmp_path)

    def plan(command_line):
        name, *arguments = shlex.split(command_line)
        recipe = importlib.import_module(f"{name}.sweep")
        settings = parse_settings(name, recipe, ["--dry-run", *arguments])
        recipe.check_settings(settings)
        workflow = Workflow(settings, is_dry_run=True)
        with contextlib.suppress(LastStageReached):
            recipe.run_steps(workflow, settings)
        workflow.directories.warn_about_outdated_results()
        return list(workflow.pending_steps.values())

    return plan
