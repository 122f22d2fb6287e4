"""Runs Windows Python under Wine: `python -m tests.support.wine -m pytest tests/unit`.

It needs x86-64 Debian or Ubuntu, CMake, micromamba and uv, and no root. All that it installs goes
into the test cache. The checkout, the models and the temporary files get paths with spaces and
accents.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from tests.support import debian
from tests.support.mingw import llama_cpp_for_windows
from tests.support.models import CACHE, NATIVE_TOOLS, SMALL, checkpoint, gguf, made_once
from tests.support.processes import ROOT

_PYTHON = "3.11"
_HOME = "Zoë Müller"
_DEBIAN_PACKAGES = ("wine64", "libwine", "libz-mingw-w64", "binutils-mingw-w64-x86-64")
# What the tests and llama-cpp-python import beside the `test` group.
_TEST_PACKAGES = ("diskcache", "gguf", "httpx", "import-linter", "langchain-openai", "openai")
_DATA_FOLDERS = ("CHAT_TEMPLATES_DIR", "BFCL_DIR", "SCHEMAS_DIR", "MCP_TOOLS_DIR")


def _run(*command, **options):
    return subprocess.run(command, check=True, text=True, **options)


def _unpack_wine(path):
    debian.unpack(_DEBIAN_PACKAGES, path)
    # Debian's script of this name starts the server from /usr.
    (path / "usr/lib/wine/wineserver64").replace(path / "usr/lib/wine/wineserver")


def _install_python(path):
    if not shutil.which("micromamba"):
        sys.exit("Windows Python comes from conda-forge. Install micromamba to fetch it.")
    create = ["micromamba", "create", "--yes", "--quiet", "--platform", "win-64", "--prefix", path]
    source = ["--override-channels", "--channel", "conda-forge", f"python={_PYTHON}"]
    own = {"CONDA_OVERRIDE_WIN": "10", "CONDA_PKGS_DIRS": str(path.parent / "packages")}
    _run(*create, *source, env=os.environ | own)


def _install_wheels(python):
    """Install the project's dependencies, and again whenever they have changed."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    needs = [project["project"][key] for key in ("dependencies", "optional-dependencies")]
    packages = [f"torch=={version('torch').partition('+')[0]}", *_TEST_PACKAGES]
    wanted = repr([needs, project["dependency-groups"], packages])
    done = python / f"{hashlib.sha256(wanted.encode()).hexdigest()[:16]}.installed"
    if done.exists():
        return
    uv = [sys.executable, "-m", "uv", "--quiet", "--system-certs", "--no-cache", "pip", "install"]
    target = ["--python-platform", "x86_64-pc-windows-msvc", "--python-version", _PYTHON]
    target += ["--target", python / "Lib/site-packages"]
    extras = ["--extra", "transformers", "--extra", "serve", "--group", "test"]
    _run(*uv, *target, "--requirements", "pyproject.toml", *extras, *packages, cwd=ROOT)
    done.touch()


class Wine:
    def __init__(self):
        self._root = made_once("wine-debian", _unpack_wine)
        self._python = made_once(f"wine-python-{_PYTHON}", _install_python)
        _install_wheels(self._python)
        self._prefix = made_once("wine-prefix", self._create_prefix)

    def python(self, *arguments):
        """Run Windows Python in the checkout, and return its exit code."""
        home = self._prefix / "drive_c" / _HOME
        links = {"project": ROOT, "test cache": CACHE, "hub cache": Path(HF_HUB_CACHE)}
        links["llama.cpp"] = llama_cpp_for_windows()
        links |= {name: Path(os.environ[name]) for name in _DATA_FOLDERS if name in os.environ}
        (home / "temp").mkdir(parents=True, exist_ok=True)
        for name, target in links.items():
            (home / name).unlink(missing_ok=True)
            (home / name).symlink_to(target.absolute())
        folders = {name: name for name in _DATA_FOLDERS if name in links}
        folders |= {"PYTHONPATH": "project", "LOCALLLM_TEST_CACHE": "test cache"}
        folders |= {"HF_HUB_CACHE": "hub cache", "PYTEST_DEBUG_TEMPROOT": "temp"}
        variables = {name: rf"C:\{_HOME}\{folder}" for name, folder in folders.items()}
        variables["PYTHONPATH"] += rf";C:\{_HOME}\llama.cpp"
        variables["WINEPATH"] = rf"Z:{self._python}\Library\bin"
        variables["KMP_AFFINITY"] = "disabled"  # torch's OpenMP asks for what Wine does not have.
        variables["PYTEST_PLUGINS"] = "tests.support.skip_absent_engines"
        variables["PWD"] = str(home / "project")  # Or Wine would resolve the link.
        environment = self._environment(self._prefix) | variables
        command = [self._root / "usr/lib/wine/wine64", self._python / "python.exe", *arguments]
        # Windows Python fails at its start if a stream is a file of the host, so it gets pipes.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, env=environment, cwd=home / "project", **pipes) as child:
            child.stdin.close()
            while output := child.stdout.read1():
                print(output.decode("cp1252", "replace"), end="", flush=True)
        return child.returncode

    def _environment(self, prefix):
        return os.environ | {
            "WINEPREFIX": str(prefix),
            "LD_LIBRARY_PATH": str(self._root / "usr/lib/x86_64-linux-gnu"),
            # Wine would download Mono and Gecko, and NumPy needs Microsoft's own C runtime.
            "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=;ucrtbase=n,b",
            "WINEDEBUG": os.environ.get("WINEDEBUG", "-all"),
            "LC_ALL": "C.UTF-8",
        }

    def _create_prefix(self, path):
        environment, programs = self._environment(path), self._root / "usr/lib/wine"
        system = path / "drive_c/windows/system32"
        system.mkdir(parents=True)
        # Debian's Wine looks for this library only where the package would have installed it.
        shutil.copy(self._root / "usr/x86_64-w64-mingw32/lib/zlib1.dll", system)
        _run(programs / "wine64", "winecfg", "-v", "win10", env=environment)
        _run(programs / "wineserver", "--wait", env=environment)
        # Extensions written in Rust get random bytes from a library that Wine 8 lacks.
        if not (library := system / "bcryptprimitives.dll").exists():
            exports = path / "exports.def"
            exports.write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
            linker = self._root / "usr/bin/x86_64-w64-mingw32-ld"
            _run(linker, "--shared", "--entry=0", "-o", library, exports)


if __name__ == "__main__":
    for repo in (SMALL, NATIVE_TOOLS):  # So that nothing under Wine downloads or converts.
        checkpoint(repo), gguf(repo)
    gguf(SMALL, "f32")
    sys.exit(Wine().python(*sys.argv[1:]))
