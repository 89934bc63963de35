"""Detects an environment that has no fairseq, or has upstream fairseq installed over `fairseq-fixed`."""

import importlib.util
from importlib.metadata import distributions

from divgen_fairseq.errors import InputError

_INSTALL_HINT = 'run pip install ".[fairseq]" in the divgen_fairseq checkout, as its docs/install.md says'


def check_installation() -> None:
    """Raise `InputError` unless exactly one distribution of fairseq is installed."""
    if importlib.util.find_spec("fairseq") is None:
        raise InputError(
            f"this command requires fairseq, which is not installed. To get it, {_INSTALL_HINT}."
        )
    if any(distributions(name="fairseq")) and any(distributions(name="fairseq-fixed")):
        raise InputError(
            "fairseq and fairseq-fixed are both installed, so one has overwritten or shadowed the other. "
            "Run pip uninstall fairseq fairseq-fixed, then install fairseq-fixed."
        )
