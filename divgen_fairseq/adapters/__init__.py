"""Everything that imports fairseq. Importing this package patches fairseq and registers all components."""

import importlib
import logging
import pkgutil

from divgen_fairseq.adapters.installation import check_installation

# Otherwise every command logs advice to install tensorboardX, which only fairseq's speech synthesis uses.
logging.getLogger("fairseq.tasks.text_to_speech").setLevel(logging.WARNING)

# Import fairseq first: the import hook then finds this package partially initialized, and does nothing.
try:
    import fairseq  # noqa: F401
except Exception:
    check_installation()
    raise

from divgen_fairseq.adapters import compat  # noqa: E402


def _import_submodules(package_name: str) -> None:
    package = importlib.import_module(package_name)
    for module in pkgutil.iter_modules(getattr(package, "__path__", []), f"{package_name}."):
        _import_submodules(module.name)


compat.install_all_patches()
check_installation()  # after the patches, so that its error is printed as one line
_import_submodules(__name__)
