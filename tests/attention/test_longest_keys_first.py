"""The key pass with one order over all heads, which is on trial."""

import pytest
import torch

from tests.attention.helpers import check, qkv

TRIAL = "longest-keys-first"
pytestmark = pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)


def test_groups_whose_queries_outgrow_the_cache(device, trial):
    """Enough tiles of keys that groups stay whole. The window keeps the work small."""
    batch = 2 if device.type == "cpu" else 70
    inputs = qkv(device, torch.bfloat16, 4200, 200, size=128, heads=4, kv_heads=2, batch=batch)
    check(*inputs, window=(30, 0))
    assert trial() == 1
