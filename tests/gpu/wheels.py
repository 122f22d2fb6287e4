"""Packs what `make test-gpu` needs on an offline x86-64 Linux machine that has torch and NumPy.

`python -m tests.gpu.wheels FOLDER PYTHON_VERSION` downloads the wheels.
"""

import subprocess
import sys
import tomllib
from pathlib import Path

_MAX_BYTES = 64 << 20
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 32))]


def download(folder, python_version):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    project = project["project"]
    extra = {
        need.partition(">")[0]: need for need in project["optional-dependencies"]["transformers"]
    }
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder]
    pip += ["--only-binary=:all:", "--python-version", python_version]
    pip += [f"--platform={platform}" for platform in _PLATFORMS]
    for old in folder.glob("*.whl"):
        old.unlink()
    subprocess.run([*pip, *project["dependencies"], extra["transformers"], "pytest"], check=True)
    subprocess.run([*pip, "--no-deps", extra["accelerate"]], check=True)  # It would bring torch.
    for numpy in folder.glob("numpy-*.whl"):  # torch must keep the one that it was installed with.
        numpy.unlink()
    size = sum(wheel.stat().st_size for wheel in folder.glob("*.whl"))
    print(f"{folder} holds {size / (1 << 20):.0f} MiB of wheels.")
    if size > _MAX_BYTES:
        sys.exit(f"That is more than the {_MAX_BYTES >> 20} MiB that they should take.")


if __name__ == "__main__":
    download(Path(sys.argv[1]), sys.argv[2])
