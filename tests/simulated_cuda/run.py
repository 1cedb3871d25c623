"""Run this Python on a CUDA device that computes nothing: `python tests/simulated_cuda/run.py ARGS...`.

A preloaded library answers for the CUDA runtime, the driver and cuBLAS. See docs/gpu.md.
"""

import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = Path(__file__).resolve().with_name("library")
LIBRARY = "libcuda.so.1"
TORCH_LIBRARIES = ["libtorch_cuda.so", "libc10_cuda.so", "libtorch_python.so", "libcaffe2_nvrtc.so"]
ENTRY_POINT = re.compile(r"__cudaGetKernel|(cuda|cublas|cu(?!File))[A-Z]\w+")


def package_folder(name: str, holding: str) -> Path:
    """Found without importing the package, which would load the real CUDA libraries."""
    spec = importlib.util.find_spec(name)
    for folder in (spec and spec.submodule_search_locations) or []:
        if Path(folder, holding).exists():
            return Path(folder, holding)
    sys.exit(f"simulated CUDA needs Linux and a CUDA 13 build of torch 2.11 or newer: no {name}/{holding}")


def symbols(which: str, *files: Path) -> set[str]:
    listing = subprocess.check_output(["nm", "--dynamic", "--portability", which, *files], text=True)
    return {re.split("[@ ]", line)[0] for line in listing.splitlines()}


def entry_points_in_use() -> set[str]:
    torch_libraries = [package_folder("torch", f"lib/{name}") for name in TORCH_LIBRARIES]
    names = {"cuInit", *symbols("--undefined-only", *torch_libraries)}
    for launcher in package_folder("triton", "backends/nvidia").glob("driver.*"):  # compiled at run time
        names.update(re.findall(r"\bcu[A-Z]\w+", launcher.read_text()))
    return {name for name in names if ENTRY_POINT.fullmatch(name)}


def build(folder: Path) -> None:
    library, stubs = folder / LIBRARY, folder / "succeed.c"
    compiler = [
        "gcc",
        "-O1",
        "-Wall",
        "-shared",
        "-fPIC",
        "-pthread",
        f"-Wl,-soname,{LIBRARY}",
        "-o",
        library,
    ]
    compiler += ["-isystem", package_folder("nvidia", "cu13/include")]
    compiler += ["-idirafter", package_folder("triton", "backends/nvidia/include")]
    compiler += sorted(SOURCES.glob("*.c"))
    subprocess.run([*compiler, "-ldl"], check=True)
    missing = entry_points_in_use() - symbols("--defined-only", library)
    stubs.write_text("".join(f"int {name}(void) {{ return 0; }}\n" for name in sorted(missing)))
    subprocess.run([*compiler, stubs, "-ldl"], check=True)
    (folder / "libcuda.so").symlink_to(LIBRARY)


def built_folder() -> Path:
    """The folder of the library for these sources and this torch. It is built on first use."""
    digest = hashlib.sha256(str(package_folder("torch", "lib/libtorch_cuda.so")).encode())
    digest.update(importlib.metadata.version("torch").encode())
    for source in [Path(__file__), *sorted(SOURCES.iterdir())]:
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "torch-compat-shim/simulated-cuda" / digest.hexdigest()[:16]
    if not folder.exists():
        if not (shutil.which("gcc") and shutil.which("nm")):
            sys.exit("simulated CUDA needs gcc and binutils")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            unfinished = Path(scratch, "build")
            unfinished.mkdir()
            build(unfinished)
            try:
                unfinished.rename(folder)
            except OSError:
                if not folder.exists():  # else another launcher has finished first
                    raise
    return folder


def environment(folder: Path) -> dict[str, str]:
    variables = dict(os.environ)
    for name, first in [("LD_PRELOAD", folder / LIBRARY), ("LD_LIBRARY_PATH", folder)]:
        variables[name] = os.pathsep.join(filter(None, [str(first), variables.get(name)]))
    # What is compiled and tuned here must never be loaded on a real GPU.
    variables.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder / "inductor"))
    variables.pop("TRITON_CACHE_DIR", None)
    return variables | {
        "TRITON_HOME": str(folder / "triton"),
        "USE_PYTORCH_KERNEL_CACHE": "0",
        "TRITON_LIBCUDA_PATH": str(folder),
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",
    }


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment(built_folder()))
