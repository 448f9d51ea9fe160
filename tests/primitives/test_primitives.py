"""Each primitive of csrc/cuda/ alone, in a kernel of a few lines."""

import pytest
import torch

BF16 = torch.bfloat16
portable = pytest.mark.parametrize("path", ["sm80"], indirect=True)
hopper = pytest.mark.parametrize("path", ["sm90"], indirect=True)
both = pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)


def integers(device, *shape, dtype=BF16):
    """Their products and sums are exact."""
    return torch.randint(-8, 9, shape).to(device, dtype)


def nans(device, *shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype, device=device)


@hopper
@pytest.mark.parametrize("release", ["thread", "warp"])
@pytest.mark.parametrize("rows", [1, 3, 40])
def test_pipeline(device, probe, release, rows):
    a = torch.randn(rows, 128).to(device)
    assert torch.equal(probe(f"pipeline_by_{release}", nans(device, rows, 128), a), a)


@portable
@pytest.mark.parametrize(("rows", "columns"), [(32, 128), (5, 67), (0, 8)])
def test_cp_async_fills_the_rest_of_a_tile_with_zeros(device, probe, rows, columns):
    a = integers(device, 40, 136)[:, :columns]
    expected = a.new_zeros(32, 128)
    expected[:rows, :columns] = a[2 : 2 + rows]
    out = nans(device, 32, 128, dtype=BF16)
    assert torch.equal(probe("cp_async_tile", out, a, number=rows), expected)


@hopper
@pytest.mark.parametrize("width", [48, 96, 128], ids=["32 bytes", "64 bytes", "128 bytes"])
def test_tma_swizzles_as_the_tile_does(device, probe, width):
    a = integers(device, 30, 136)[:, : width - 3]
    expected = a.new_zeros(32, width)
    expected[:28, : width - 3] = a[2:]
    assert torch.equal(probe("tma_tile", nans(device, 32, width, dtype=BF16), a), expected)


@both
@pytest.mark.parametrize("width", [32, 128])
def test_gemm_nt(path, device, probe, width):
    a, b = integers(device, 64, width), integers(device, 32, width)
    out = probe(f"{path}_nt_{width}", nans(device, 64, 32), a, b)
    assert torch.equal(out, a.float() @ b.float().T)


@both
@pytest.mark.parametrize("width", [32, 128])
def test_gemm_nn(path, device, probe, width):
    a, b = integers(device, 64, 32).float(), integers(device, 32, width)
    assert torch.equal(probe(f"{path}_nn_{width}", nans(device, 64, width), a, b), a @ b.float())


@hopper
def test_gemm_tn(device, probe):
    a, b = integers(device, 32, 64), integers(device, 32, 128)
    assert torch.equal(probe("sm90_tn", nans(device, 64, 128), a, b), a.float().T @ b.float())


@portable
@pytest.mark.parametrize("form", ["fast", "exact", "lazy", "merged"])
@pytest.mark.parametrize("size", [1, 100, 1e12, 1e37])
def test_online_softmax(device, probe, form, size):
    """Row 0 is empty, row 1 has ties, row 2 starts late, and row 3's max is hidden by its bias."""
    scores, bias = torch.randn(16, 48) * size, torch.zeros(16, 3)
    scores[0], scores[1], scores[2, :20], scores[3, 0] = -torch.inf, size, -torch.inf, 9 * size
    bias[3, 0] = -torch.inf
    if size < 1e12:
        bias[4:] = torch.rand(12, 3)
    out = probe(f"softmax_{form}", nans(device, 16, 50), scores.to(device), bias.to(device), 0.25)
    out, logits = out.cpu().double(), scores.double() / 4 + bias.repeat_interleave(16, 1)
    assert not out[0, :48].any() and out[0, 48:].tolist() == [-torch.inf, 0]
    torch.testing.assert_close(out[1:, :48], logits[1:].softmax(1), rtol=1e-4, atol=1e-30)
    largest = logits[1:].amax(1)
    log_sum = (logits[1:] - largest[:, None]).logsumexp(1)
    torch.testing.assert_close(out[1:, 48] - largest + out[1:, 49], log_sum, rtol=0, atol=1e-4)


CORNERS = pytest.mark.parametrize(
    ("start", "columns"), [(8, 64), (8, 40), (3, 37)], ids=["whole", "vectors", "elements"]
)


@portable
@CORNERS
@pytest.mark.parametrize("add", [False, True], ids=["set", "add"])
@pytest.mark.parametrize(("name", "dtype"), [("fp32", torch.float32), ("bf16", BF16)])
def test_a_fragment_is_stored_in_its_corner_alone(device, probe, start, columns, add, name, dtype):
    a, memory = integers(device, 16, 96).float(), integers(device, 18, 112, dtype=dtype)
    corner = (slice(1, 14), slice(start, start + columns))
    expected = memory.clone()
    expected[corner] = a[:13, :columns] + memory[corner] * add
    probe(f"store_{name}", memory[corner], a, number=add)
    assert torch.equal(memory, expected)


@portable
@CORNERS
def test_quad_rows(device, probe, start, columns):
    span = slice(start, start + columns)
    a, b = integers(device, 16, 64).float(), integers(device, 8, 80)
    memory = integers(device, 16, 80)
    expected = memory.clone()
    expected[:8, span], expected[8:, span] = a[:8, :columns] / 2, b[:, span]
    probe("quad_rows", memory[:, span], a, b[:, span], 0.5)
    assert torch.equal(memory, expected)
