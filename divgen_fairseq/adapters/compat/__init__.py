"""Patches for fairseq's bugs, in one module per subject. Each patch's docstring states the upstream bug."""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import divgen_fairseq_compat.patches

# Each defines `install_patches`. Where two modules wrap one function, the later wrapper is the outer one.
_PATCH_MODULES = (
    "data",
    "training",
    "distributed",
    "checkpoints",
    "best_checkpoints",
    "config",
    "generation",
    "max_length",
    "diverse_beam",
    "multilingual",
    "speech",
    "decoding_flags",
    "from_pretrained",
    "exception_hook",
)


def install_all_patches() -> None:
    """Patch fairseq for the whole process."""
    divgen_fairseq_compat.patches.install_patches()  # already done at startup if the package is installed
    # Import all modules first, because `config` patches every fairseq module that is loaded by then.
    modules = [importlib.import_module(f"{__name__}.{name}") for name in _PATCH_MODULES]
    for module in modules:
        module.install_patches()


def wrap_attribute(target: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make `target.name(...)` call `wrapper(original, ...)`.

    Args:
        target: A module or a class.
        name: The name of one of its functions, which may already be wrapped.
        wrapper: Takes the original function, followed by the arguments of the call.
    """
    original = getattr(target, name)

    @functools.wraps(original)
    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(target, name, call_wrapper)


def find_command_module(name: str) -> ModuleType | None:
    """Return the module of a fairseq command if it is fully loaded, also under `python -m`.

    The module is never imported here, because importing it configures logging.

    Args:
        name: A module name, such as "fairseq_cli.generate".
    """
    module = sys.modules.get(name) or sys.modules["__main__"]
    spec = getattr(module, "__spec__", None)  # a script has no spec under pdb or IPython
    # The module has no `cli_main` yet if its own imports are what loads fairseq and the plugin.
    return module if spec and spec.name == name and hasattr(module, "cli_main") else None
