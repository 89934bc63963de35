"""Runs a patch around the execution of a module, without changing the module's file."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from types import ModuleType

ImportPatch = Callable[[ModuleType], AbstractContextManager[None]]


class _PatchingFinder:
    """An import finder that delegates the search for one module, and wraps the loader that it gets."""

    def __init__(self, module_name: str, patch: ImportPatch) -> None:
        self._module_name, self._patch = module_name, patch
        self._is_searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._module_name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.origin is None or spec.loader is None:
            return spec
        exec_module = spec.loader.exec_module

        def exec_patched_module(module: ModuleType) -> None:
            if module.__name__ != name:  # one loader may serve several modules
                exec_module(module)
                return
            with self._patch(module):
                exec_module(module)

        spec.loader.exec_module = exec_patched_module  # type: ignore[method-assign]
        return spec


def patch_import(module_name: str, patch: ImportPatch) -> None:
    """Execute a module inside a context manager when it is imported.

    Args:
        module_name: Absolute name of the module.
        patch: Returns the context manager for the module. If the module is already imported, the context is
            entered and exited immediately.
    """
    if module_name in sys.modules:
        with patch(sys.modules[module_name]):
            return
    sys.meta_path.insert(0, _PatchingFinder(module_name, patch))
