"""The build hook that compiles the C++ kernels. Without a compiler, irlnx installs without them."""

import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface):
    """Build the kernels in the source tree, where an editable install finds them, and pack them."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Run the build, and add its files to the wheel."""
        builder = runpy.run_path(str(Path(self.root, "irlnx/kernels/native/build.py")))
        build_data["artifacts"].append("/irlnx/kernels/native/lib/*")
        if error := builder["build"]():
            self.app.display_warning(f"irlnx will use its JAX kernels, because {error}.")
            return
        # The libraries do not use Python's C interface, so one wheel serves every version of it.
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["tag"] = f"py3-none-{platform}"
        build_data["pure_python"] = False
