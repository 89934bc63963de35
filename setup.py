"""The one build step that pyproject.toml cannot declare: installing the start-up file."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithStartupFile(build_py):
    def run(self) -> None:
        # setuptools would pack modules left by an earlier build, and the plugin imports all that it finds.
        shutil.rmtree(Path(self.build_lib, "divgen_fairseq"), ignore_errors=True)
        super().run()
        wheel_root = (
            self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        )
        self.copy_file("divgen_fairseq_compat.pth", wheel_root, preserve_mode=False)


setup(cmdclass={"build_py": BuildWithStartupFile})
