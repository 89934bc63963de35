"""Starts examples/run_recipe.py from a process that has imported Snakemake, which takes seconds."""

import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
from pathlib import Path

from tests.support.commands import PLUGIN, TIMEOUT_SECONDS, CommandResult

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "workflow.scheduler", "tabulate"])


def _run_in_new_session(arguments, cwd, environment, stream_paths):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for descriptor, path in enumerate(stream_paths, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = [str(PLUGIN.parent / "examples/run_recipe.py"), *arguments]
    runpy.run_path(sys.argv[0], run_name="__main__")


class RecipeProcess:
    """A context manager for a running recipe. `script` is its entry point, relative to `examples`."""

    def __init__(self, script, *arguments, cwd, environment):
        self._directory = tempfile.TemporaryDirectory()
        self._stream_paths = [Path(self._directory.name, name) for name in ("stdout", "stderr")]
        for path in self._stream_paths:
            path.touch()
        arguments = [script.removesuffix(".sh").removesuffix("/run"), *arguments]
        self._process = _CONTEXT.Process(
            target=_run_in_new_session, args=(arguments, cwd, environment, self._stream_paths)
        )
        self._process.start()
        self.pid = self._process.pid

    def get_result(self, timeout=TIMEOUT_SECONDS):
        """Wait for the exit, and return the output so far. The return code is None after `timeout`."""
        self._process.join(timeout)
        return CommandResult(self._process.exitcode, *(path.read_text() for path in self._stream_paths))

    def wait_until(self, predicate):
        """Wait until `predicate` accepts the result so far, while the recipe runs."""
        for _ in range(TIMEOUT_SECONDS * 10):
            if predicate(result := self.get_result(timeout=0.1)):
                return
            assert result.returncode is None, result.output
        raise TimeoutError(result.output)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.terminate()
        self._process.join()
        self._directory.cleanup()
