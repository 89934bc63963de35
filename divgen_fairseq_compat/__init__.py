"""Makes `fairseq-fixed` importable and usable on Python 3.15 and torch 2.16, without changing its results.

`divgen_fairseq_compat.pth` imports this module when Python starts, so it imports only what is already loaded.
It is not part of `divgen_fairseq`, because importing that package loads the plugin.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class _FairseqFinder:
    """An import finder that installs the compatibility patches just before fairseq is first imported."""

    is_installed = False

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name in ("fairseq", "fairseq_cli") and not self.is_installed:
            self.is_installed = True
            from divgen_fairseq_compat.patches import install_patches

            install_patches()
        return None


sys.meta_path.insert(0, _FairseqFinder())
