"""Builds the native kernels into each wheel, or beside the source for an editable install."""

import platform
import runpy
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import SimpleNamespace

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

kernels = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parent / "src/rollwright/kernels/build.py"))
)


def platform_tag():
    name = sysconfig.get_platform()
    if sys.platform == "darwin":  # Python may be universal, but the libraries are not
        name = f"macosx-{kernels.OLDEST_MACOS}-{platform.machine()}"
    return name.replace("-", "_").replace(".", "_")


class KernelsHook(BuildHookInterface):
    def initialize(self, version, build_data):
        self.scratch = tempfile.TemporaryDirectory()
        is_editable = version == "editable"
        folder = kernels.LIBRARIES if is_editable else Path(self.scratch.name, "lib")
        try:
            kernels.build(folder)
        except kernels.BuildError as error:
            if kernels.is_strict():
                raise
            self.app.display_warning(f"{error}\nrollwright will run on plain JAX, which is slower.")
            return
        if not is_editable:
            build_data["force_include"][str(folder)] = "rollwright/kernels/lib"
            # The libraries use nothing of Python's, so one wheel serves every version.
            build_data.update(pure_python=False, tag=f"py3-none-{platform_tag()}")

    def finalize(self, version, build_data, artifact_path):
        self.scratch.cleanup()
