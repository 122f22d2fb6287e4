"""A pytest plug-in that skips whatever imports an engine that is not installed under Wine."""

import sys
from importlib.machinery import ModuleSpec

import pytest

_ENGINES = ("ctransformers", "mlx", "mlx_lm")


class _Skipper:
    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self) if name in _ENGINES else None

    def create_module(self, spec):
        pytest.skip(f"{spec.name} is not installed here.", allow_module_level=True)

    def exec_module(self, module): ...


sys.meta_path.append(_Skipper())  # Last, so that an engine that is installed is found first.
