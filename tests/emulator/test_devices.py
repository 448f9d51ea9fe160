"""Every family on each real GPU's sizes, with blocks in several orders."""

import pytest
import torch

from tests import emulator
from tests.samples import DIFFERENTIABLE, SAMPLES, Make, evaluate
from thinops._extension import C


@pytest.fixture(autouse=True)
def _emulated(request):
    if not request.config.getoption("--emulate"):
        pytest.skip("needs --emulate")


@pytest.mark.parametrize(
    ("path", "gpu"),
    [("sm90", "H100"), ("sm80", "H100"), ("sm80", "A100"), ("sm80", "RTX 3090")],
    indirect=["path"],
)
@pytest.mark.parametrize("name", SAMPLES)
def test_real_devices_agree_with_the_cpu(path, device, launches, gpu, name):
    sample = (*SAMPLES[name](Make(device, torch.bfloat16)), name in DIFFERENTIABLE)
    emulator.use_gpu(gpu)
    C.configure(path if gpu == "H100" else "sm90", False)  # the others must decline it themselves
    results, names = evaluate(*sample), launches()
    assert names and (path == "sm90" or "_sm90.cu" not in names)
    C.configure(None, False)
    for actual, expected in zip(results, evaluate(*sample), strict=True):
        assert (actual - expected).float().norm() <= 0.01 * expected.float().norm()


@pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_deterministic_results_do_not_depend_on_the_order_of_blocks(
    path, device, deterministic, name
):
    sample, results = SAMPLES[name](Make(device, torch.bfloat16)), []
    for seed in range(3):
        emulator.use_gpu(emulator.DEFAULT_GPUS[path], seed)
        results.append(evaluate(*sample))
    torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)
