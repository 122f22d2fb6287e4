import os

os.environ["HF_HUB_OFFLINE"] = "1"  # huggingface_hub reads this when it is imported.

from functools import cache

import pytest
import torch
import transformers

from tests.gpu.models import save_model

_ACCELERATOR = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
DEVICE = _ACCELERATOR.type if _ACCELERATOR else "cpu"


def pytest_terminal_summary(terminalreporter):
    name = torch.cuda.get_device_name() if DEVICE == "cuda" else DEVICE
    where = "NO GPU: this ran on the CPU" if DEVICE == "cpu" else f"This ran on {name}"
    versions = f"torch {torch.__version__} and transformers {transformers.__version__}"
    terminalreporter.write_line(f"{where}, with {versions}.")


@pytest.fixture(scope="session")
def device():
    """The kind of device that a model must land on without being told."""
    return DEVICE


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Returns a family's checkpoint folder, and its reference model."""

    @cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, save_model(family, folder)

    return save
