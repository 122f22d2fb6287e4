"""Linear layers on oneDNN give torch's own products."""

from copy import deepcopy

import pytest
import torch

from langchain_localllm._engines import hardware
from langchain_localllm._engines.transformers.linear import OneDnnLinear, use_onednn_linear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def mkl_on_amd(monkeypatch):
    monkeypatch.setattr(hardware, "is_amd_cpu", lambda: True)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)


@torch.no_grad()
@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
@pytest.mark.parametrize("shape", [(), (0,), (1, 1), (3, 5), (2, 200)])
def test_same_products(shape, step):
    torch.manual_seed(0)
    own = torch.nn.Sequential(torch.nn.Linear(10, 24), torch.nn.Linear(24, 7, bias=False))
    use_onednn_linear(ours := deepcopy(own))
    assert {type(layer) for layer in ours} == {OneDnnLinear}
    tokens = torch.randn(*shape, 10 * step)[..., ::step]
    torch.testing.assert_close(ours(tokens), own(tokens), check_stride=True)


@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16}, {"device": "meta"}])
def test_other_weights_keep_their_kernel(options):
    use_onednn_linear(layer := torch.nn.Linear(4, 4, **options))
    assert type(layer) is torch.nn.Linear
