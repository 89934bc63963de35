"""Subword schemes, one per module. Every `SubwordScheme` subclass in this package is found automatically."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Sequence

from divgen_fairseq.tokenization.schemes.base import SubwordScheme
from divgen_fairseq.tokenization.schemes.subword_nmt import SubwordNmtScheme


@functools.cache
def list_schemes() -> tuple[SubwordScheme, ...]:
    """Return every scheme, in the order of detection, which is the alphabetical order of the modules."""
    modules = [importlib.import_module(f"{__name__}.{info.name}") for info in pkgutil.iter_modules(__path__)]
    return tuple(
        scheme_class()
        for module in modules
        for _, scheme_class in inspect.getmembers(module, inspect.isclass)
        if issubclass(scheme_class, SubwordScheme)
        and scheme_class is not SubwordScheme
        and scheme_class.__module__ == module.__name__
    )


def detect_vocabulary_scheme(symbols: Sequence[str], special_count: int) -> SubwordScheme:
    """Return the first scheme that matches a vocabulary, or else subword-nmt, which also covers whole words.

    Args:
        symbols: The vocabulary, indexed by token id.
        special_count: The number of special symbols at the start of `symbols`.
    """
    matches = (scheme for scheme in list_schemes() if scheme.matches_vocabulary(symbols, special_count))
    return next(matches, SubwordNmtScheme())
