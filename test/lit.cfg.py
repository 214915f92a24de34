"""Configures the lit suite. CMake supplies the folders, through lit.site.cfg.py."""

import os
import shutil
from pathlib import Path

import lit.formats

config = config  # noqa: F821 (lit defines it)
tests, build = Path(__file__).parent, Path(config.build_dir)

config.name = "ampc"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.excludes = ["Inputs", "python"]
config.test_source_root = str(tests)
config.test_exec_root = str(build / "test")

path = os.pathsep.join([str(build / "bin"), os.environ["PATH"], config.llvm_tools_dir])
config.environment["PATH"] = path
config.environment["AMPC_CACHE_DIR"] = str(build / "test" / "cache")
# Tests ask for more memory than there is. ASan's own dlopen does not search their run paths.
config.environment["ASAN_OPTIONS"] = "allocator_may_return_null=1"
libraries = [str(build / "lib"), os.environ.get("LD_LIBRARY_PATH")]
config.environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
config.substitutions.append(("%examples", str(tests.parent / "examples")))
config.substitutions.append(("%inputs", str(tests / "Inputs")))
if shutil.which("ptxas", path=path):
    config.available_features.add("ptxas")
