"""Imports torch and fairseq once, then forks one process for each command.

The plugin is never imported here, so a command loads it as it would from a shell. Each line on standard
input is a JSON list of jobs to run concurrently; the response is a line with their exit codes.
"""

import atexit
import gc
import json
import logging
import os
import runpy
import signal
import sys
import warnings


def run_like_python(arguments):
    """Do what `python ARGUMENTS` does, for `-c CODE ...` and `SCRIPT ...`, and return the exit code."""
    try:
        if arguments[0] == "-c":
            sys.argv = ["-c", *arguments[2:]]
            exec(arguments[1], {"__name__": "__main__"})
        else:
            sys.argv = arguments
            if arguments[0].endswith("fairseq-train"):  # it configures logging before importing fairseq
                logging.root.handlers.clear()
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as exit_request:
        if exit_request.code is None or isinstance(exit_request.code, int):
            return exit_request.code or 0
        print(exit_request.code, file=sys.stderr)
        return 1
    except BaseException:
        sys.excepthook(*sys.exc_info())
        return 1
    return 0


def start_job(job):
    if child := os.fork():
        return child
    code = 1
    try:
        signal.alarm(job["timeout"])
        for descriptor, path in enumerate(job["streams"]):
            os.dup2(os.open(path, os.O_WRONLY if descriptor else os.O_RDONLY), descriptor)
        os.chdir(job["cwd"])
        os.environ.update(job["env"])
        sys.path[:0] = filter(None, job["env"].get("PYTHONPATH", "").split(os.pathsep))
        code = run_like_python(job["arguments"])
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)  # tearing torch down takes longer than most commands


def wait_for_children(children):
    exit_codes = {}
    while len(exit_codes) < len(children):
        child, status = os.wait()
        exit_codes[child] = os.waitstatus_to_exitcode(status)
        if exit_codes[child]:  # the other ranks would wait for this one until their timeout
            for other in set(children) - set(exit_codes):
                os.kill(other, signal.SIGTERM)
    return [exit_codes[child] for child in children]


def warm_up_hydra():
    """Hydra builds its override grammar and discovers its plugins on first use."""
    from fairseq import options
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf

    convert_namespace_to_omegaconf(
        options.parse_args_and_arch(options.get_training_parser(), ["data", "--arch", "lstm"])
    )


def serve_requests():
    del sys.path[0]  # this directory
    requests, responses = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import fairseq  # noqa: F401
    import sacrebleu  # noqa: F401
    import torch._dynamo  # noqa: F401  (every torch optimizer imports it, which takes seconds)

    warm_up_hydra()
    warnings.filterwarnings("error", module="divgen_fairseq.*")
    gc.freeze()
    gc.set_threshold(200_000)  # commands are too short to need frequent collections
    for line in requests:
        print(
            json.dumps(wait_for_children([start_job(job) for job in json.loads(line)])),
            file=responses,
            flush=True,
        )
    gc.unfreeze()  # or triton reports its frozen objects as leaks at exit


if __name__ == "__main__":
    serve_requests()
