"""Losses, models, decoding rules and scorers that make fairseq models repeat less and say more.

Importing this package registers them with fairseq, immediately if it is loaded and otherwise when it is
imported. The parts that need neither torch nor fairseq, such as `divgen score`, import neither.
"""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from divgen_fairseq_compat.import_hook import patch_import

__version__ = "0.1.0"


@contextmanager
def _register_plugin(fairseq: ModuleType) -> Iterator[None]:
    yield
    importlib.import_module(f"{__name__}.adapters")


patch_import("fairseq", _register_plugin)
