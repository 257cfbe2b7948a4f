"""Builds and loads device.cpp, which must happen before torch is imported."""

import ctypes
import hashlib
import subprocess
from importlib.metadata import distribution
from pathlib import Path

_SOURCE = Path(__file__).with_suffix(".cpp")


def load_idle_device() -> None:
    torch = distribution("torch")
    root = Path(str(torch.locate_file("torch")))
    if (root / "lib/libtorch_cuda.so").exists():  # it brings its own, which needs a real GPU
        return
    digest = hashlib.sha256(_SOURCE.read_bytes() + bytes(root)).hexdigest()[:12]
    built = _SOURCE.parent / "__pycache__" / f"device-{torch.version}-{digest}.so"
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        places = [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
        command = ["c++", "-std=c++20", "-shared", "-fPIC", _SOURCE, "-o", built, *places]
        subprocess.run([*command, "-lc10", "-ltorch_cpu"], check=True)
    ctypes.CDLL(str(built))
