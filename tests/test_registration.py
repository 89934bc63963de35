"""The plugin registers with fairseq in any import order. Each test needs a process without the plugin."""

ASSERT_REGISTERED = "assert 'itf_cross_entropy' in sys.modules['fairseq.criterions'].CRITERION_REGISTRY"


def test_plugin_registers_lazily_when_imported_before_fairseq(commands):
    code = f"""
import importlib.util, sys, divgen_fairseq
assert importlib.util.find_spec("fairseq")  # a lookup without an import must not consume the hook
assert not {{"torch", "fairseq", "numpy"}} & set(sys.modules)
import fairseq_cli.interactive  # partially initialized when its imports load fairseq and the plugin
{ASSERT_REGISTERED}
"""
    commands.python(code, fresh=True)


def test_plugin_registers_when_imported_after_fairseq(commands):
    commands.python(
        f"""
import sys, fairseq
assert "divgen_fairseq" not in sys.modules
del sys.modules["__main__"].__spec__  # as under pdb
import divgen_fairseq
{ASSERT_REGISTERED}
"""
    )


def test_plugin_registers_when_spawned_worker_imports_it_by_unpickling(commands):
    code = f"""
import multiprocessing, divgen_fairseq
from fairseq.criterions import CRITERION_REGISTRY
names = {{"criterion": CRITERION_REGISTRY["itf_cross_entropy"]}}
check = "import sys; " + {ASSERT_REGISTERED!r}
worker = multiprocessing.get_context("spawn").Process(target=exec, args=(check, names))
worker.start()
worker.join()
raise SystemExit(worker.exitcode)
"""
    commands.python(code)
