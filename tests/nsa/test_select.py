"""Selection with given indices."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import thinops
from tests.accuracy import STRIDINGS, assert_accurate, compare, restride
from tests.helpers import offsets, qkv
from tests.nsa.helpers import any_indices, check_select, noise, same_indices, with_gradients
from thinops import nsa
from thinops._extension import C
from thinops.reference.attention import attention

BF16 = torch.bfloat16


@pytest.fixture(params=[False, True], ids=["partials", "two-pass"])
def stragglers(request, path):
    """Makes every slot one. At these lengths few would be, and test_unions.py covers that."""
    if request.param and path != "sm90":
        pytest.skip("only Hopper's forward has two passes")
    C.force_specialist("union-selection", False)
    C.force_specialist("two-pass-selection", request.param)
    yield
    C.force_specialist("two-pass-selection", None)
    C.force_specialist("union-selection", None)


def test_dtypes(device, dtype):
    q, k, v = qkv(device, dtype, 30, 150, heads=8, kv_heads=2, batch=2)
    check_select(q, k, v, any_indices(q, k, 3, 64))


@pytest.mark.parametrize("block_size", [16, 32, 64, 128])
def test_block_sizes(device, stragglers, block_size):
    q, k, v = qkv(device, BF16, 40, 2 * block_size + 20, heads=16)
    check_select(q, k, v, any_indices(q, k, 3, block_size).int(), block_size=block_size)


@pytest.mark.parametrize("group", [1, 3, 8, 9, 20, 32, 33])
def test_group_sizes(device, stragglers, group):
    q, k, v = qkv(device, torch.float16, 35, 75, heads=2 * group, kv_heads=2, size=32)
    check_select(q, k, v, any_indices(q, k, 2, 32), block_size=32)


@pytest.mark.parametrize(
    "sizes", [(1, 3), (60, 100), (128, 128), (192, 128), (65, 129), (256, 256), (16, 256)], ids=str
)
@pytest.mark.parametrize(("dtype", "group"), [(BF16, 5), (BF16, 16), (torch.float32, 2)], ids=str)
def test_head_sizes(device, dtype, group, sizes):
    q, k, v = qkv(device, dtype, 21, 80, heads=group, size=sizes[0], v_size=sizes[1])
    check_select(q, k, v, any_indices(q, k, 3, 64))


@pytest.mark.parametrize(("slots", "group"), [(0, 4), (1, 16), (17, 4), (37, 16)])
def test_slot_counts(device, slots, group):
    q, k, v = qkv(device, BF16, 18, 700, heads=group, size=16)
    check_select(q, k, v, any_indices(q, k, slots, 16), block_size=16)


def test_packed_documents_among_nans(device):
    q, k, v = qkv(device, BF16, 170, 500, heads=8, size=16)
    indices = any_indices(q, k[:, :200], 1, 64)
    pair = (offsets([70, 0, 90], device), offsets([65, 10, 410], device))
    function = partial(nsa.select, block_indices=indices, cu_seqlens=pair)
    check_select(q, k, v, indices, cu_seqlens=pair)
    expected = with_gradients(function, q, k, v)
    q[:, 160:] = k[:, 65:75] = v[:, 65:75] = k[:, 485:] = v[:, 485:] = torch.nan
    torch.testing.assert_close(with_gradients(function, q, k, v), expected)


@pytest.mark.parametrize(("group", "block_size"), [(2, 32), (8, 64), (16, 32)])
@pytest.mark.parametrize("lengths", [[33, 31], [33]], ids=str)
@pytest.mark.parametrize("unions", [True, False])
def test_a_nan_stays_in_its_document(device, stragglers, group, block_size, lengths, unions):
    """The first document has an odd length, and every one of its rows sees the NaN."""
    C.force_specialist("union-selection", unions)
    q, k, v = qkv(device, BF16, 64, heads=group, size=16)
    options = {"block_size": block_size, "cu_seqlens": offsets(lengths, device)}
    function = partial(nsa.select, block_indices=same_indices(q, k, [0]), **options)
    expected = with_gradients(function, q, k, v)
    k[:, 0] = v[:, 0] = torch.nan
    for actual, clean in zip(with_gradients(function, q, k, v), expected, strict=True):
        torch.testing.assert_close(actual[:, 33:], clean[:, 33:])


def test_packed_documents_that_are_all_dense(device, deterministic):
    q, k, v = qkv(device, BF16, 100, heads=4, size=16)
    check_select(q, k, v, any_indices(q, k, 3, 64), cu_seqlens=offsets([70, 30], device))


def test_many_blocks_of_64(device):
    """The union of the tokens' blocks goes round the ring several times."""
    q, k, v = qkv(device, BF16, 17, 2500, heads=16, size=128)
    check_select(q, k, v, any_indices(q, k, 5, 64))


def test_more_blocks_than_shared_memory_can_count(device):
    q, k, v = qkv(device, BF16, 3, 16 * 17000, size=8)
    check_select(q, k, v, same_indices(q, k, [16999, 5, 16383, 16384]), block_size=16)


@pytest.mark.parametrize("scale", [-0.3, 0.0, 4.0])
def test_scales(device, dtype, scale):
    q, k, v = qkv(device, dtype, 20, 70, heads=4, size=16)
    check_select(q, k, v, any_indices(q, k, 3, 16), scale=scale, block_size=16)


@pytest.mark.parametrize("striding", STRIDINGS[1:])
def test_strides(device, dtype, striding):
    q, k, v = qkv(device, dtype, 9, 40, heads=6, kv_heads=2, batch=2, size=24)
    indices, incoming = any_indices(q, k, 2, 16), torch.randn_like(q)
    results = [
        with_gradients(
            partial(nsa.select, block_indices=restride(indices, how), block_size=16),
            *(restride(x, how) for x in (q, k, v)),
            incoming=restride(incoming, how),
        )
        for how in ("contiguous", striding)
    ]
    torch.testing.assert_close(*results)


@settings(max_examples=12)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 20), st.integers(0, 70)), min_size=1, max_size=4),
    spare=st.integers(0, 3),
    group=st.sampled_from([1, 4, 7, 16]),
    slots=st.integers(1, 5),
    block_size=st.sampled_from([16, 32, 128]),
    dtype=st.sampled_from([BF16, torch.float32]),
)
def test_any_packing(device, lengths, spare, group, slots, block_size, dtype):
    torch.manual_seed(0)
    rows, tokens = zip(*lengths, strict=True)
    q, k, v = qkv(device, dtype, sum(rows) + spare, sum(tokens) + spare, heads=group, size=16)
    indices = any_indices(q, k[:, : max(tokens)], slots, block_size)
    counts = torch.randint(-1, slots + 3, indices.shape[:3]).to(device)
    pair = (offsets(rows, device), offsets(tokens, device, torch.int64))
    options = {"block_counts": counts, "block_size": block_size, "cu_seqlens": pair}
    check_select(q, k, v, indices, noise(dtype), **options)


@pytest.mark.parametrize("shape", [(0, 5, 5), (1, 0, 5), (1, 5, 0), (1, 30, 9)], ids=str)
def test_empty_tensors_and_more_queries_than_keys(device, dtype, deterministic, shape):
    q, k, v = qkv(device, dtype, shape[1], shape[2], batch=shape[0], size=8)
    check_select(q, k, v, same_indices(q, k, [0]), noise(dtype))


@pytest.mark.parametrize("query_heads", [2, 8, 14, 40])
def test_all_blocks_give_causal_attention(device, query_heads):
    q, k, v = qkv(device, BF16, 128, heads=query_heads, kv_heads=2)
    ours = partial(thinops.parallel_nsa, block_indices=same_indices(q, k, [0, 1]))
    compare(ours, partial(attention, causal=True), q, k, v)


@pytest.mark.parametrize("padding", [-1, 70, -(2**40), 2**32, 2**62])
def test_padding_is_skipped(device, padding):
    q, k, v = qkv(device, BF16, 12, 70, heads=16)
    ones = q.new_ones(()).expand_as(q)
    results = [
        with_gradients(
            partial(nsa.select, block_indices=same_indices(q, k, blocks)), q, k, v, incoming=ones
        )
        for blocks in ([padding, 0], [0])
    ]
    torch.testing.assert_close(*results)


def test_a_duplicate_adds_ln_2(device):
    q, k, v = qkv(device, BF16, 40, 128, heads=16)
    bias = torch.tensor([2.0] * 64 + [1.0] * 64, device=device).double().log()
    compare(
        partial(nsa.select, block_indices=same_indices(q, k, [0, 0, 1])),
        lambda q, k, v: attention(q, k, v, causal=True, mask=bias.to(q.dtype)),
        q, k, v,
    )  # fmt: skip


def test_an_integer_count_does_not_cut_given_indices(device):
    q, k, v = qkv(device, BF16, 10, 48, heads=16, size=16)
    options = {"block_indices": same_indices(q, k, [0, 1, 2]), "block_size": 16}
    ours = partial(thinops.parallel_nsa, block_counts=1, **options)
    compare(ours, partial(attention, causal=True), q, k, v)


@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_at_a_time(device, dtype, wanted):
    inputs = qkv(device, dtype, 10, 40, heads=4, size=16)
    function = partial(nsa.select, block_indices=any_indices(*inputs[:2], 2, 16), block_size=16)
    incoming = torch.randn_like(inputs[0])
    expected = with_gradients(function, *inputs, incoming=incoming)[1 + wanted]
    inputs[wanted].requires_grad_()
    function(*inputs).backward(incoming)
    torch.testing.assert_close(inputs[wanted].grad, expected)


def test_deterministic_mode_is_right(device, dtype, deterministic):
    q, k, v = qkv(device, dtype, 100, heads=6, kv_heads=2, size=16)
    check_select(q, k, v, any_indices(q, k, 5, 16), block_size=16)


@pytest.mark.parametrize(("dtype", "group"), [(BF16, 3), (BF16, 16), (torch.float32, 3)], ids=str)
def test_deterministic_mode_with_a_list_of_several_items(device, dtype, group, deterministic):
    q, k, v = qkv(device, dtype, 600 // group, 260, heads=group, size=16)
    check_select(q, k, v, same_indices(q, k, [0, 3]))


@pytest.mark.large
@pytest.mark.parametrize(("dtype", "group"), [(BF16, 2), (BF16, 16), (torch.float32, 16)], ids=str)
def test_deterministic_mode_repeats(device, dtype, group, deterministic):
    tokens = 3000 if device.type == "cuda" else 200
    q, k, v = qkv(device, dtype, tokens, heads=2 * group, kv_heads=2)
    function = partial(nsa.select, block_indices=any_indices(q, k, 8, 64))
    first, *others = (with_gradients(function, q, k, v) for _ in range(3))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_several_windows(device):
    """Wide groups and heads make the windows short."""
    q, k, v = qkv(device, BF16, 130, heads=128, size=256)
    indices = torch.where(torch.rand(1, 130, 1, 1) < 0.1, 0, -1).to(device)
    check_select(q, k, v, indices, block_size=16)


@pytest.mark.large
def test_backward_over_many_blocks(device):
    """Each token chooses its own block of 2^13, and weighs the keys that it sees alike."""
    tokens = 2**17
    q, k, v = (torch.zeros(1, tokens, 1, 1, device=device) for _ in range(3))
    own = (torch.arange(tokens, device=device) // 16).view(1, -1, 1, 1)
    function = partial(nsa.select, block_indices=own, block_size=16)
    dv = with_gradients(function, q, k, v, incoming=torch.ones_like(q))[3]
    expected = (1 / torch.arange(16.0, 0, -1, device=device)).cumsum(0).flip(0)
    torch.testing.assert_close(dv.view(-1, 16), expected.expand(tokens // 16, -1))


@pytest.mark.parametrize("unions", [True, False])
def test_bad_offsets_stay_in_bounds(device, stragglers, dtype, path, unions):
    C.force_specialist("union-selection", unions)
    q, k, v = qkv(device, dtype, 100, heads=4, size=16)
    indices = any_indices(q, k, 1, 64)
    for values in ([0, 80, 10, 100], [-9, 20, 999], [30, 0, 100, 0, 100]):
        cu_seqlens = torch.tensor(values, device=device)
        function = partial(nsa.select, block_indices=indices, cu_seqlens=cu_seqlens)
        if path == "cpu":
            with pytest.raises(ValueError, match="cu_seqlens must"):
                function(q, k, v)
        else:
            with_gradients(function, q, k, v)
    check_select(q, k, v, indices)


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["sm80", "sm90"], indirect=True)
class TestLarge:
    @pytest.mark.parametrize(
        ("group", "k_size", "repeat"), [(16, 128, False), (4, 128, False), (16, 192, True)]
    )
    def test_sampled_rows_at_16k(self, device, request, group, k_size, repeat):
        """Only sampled rows get an incoming gradient, so they alone make dk and dv."""
        if repeat:
            request.getfixturevalue("deterministic")
        tokens, heads = 16384, 3
        q, k, v = (
            torch.randn(1, tokens, *shape, device=device, dtype=BF16)
            for shape in ((heads * group, k_size), (heads, k_size), (heads, 128))
        )
        own = torch.arange(tokens, device=device)[:, None, None] // 64
        indices = (torch.rand(1, tokens, heads, 16, device=device) * (own + 1)).long()
        rows = torch.randperm(tokens)[:24].tolist()
        incoming = q.new_zeros(1, tokens, heads * group, 128)
        incoming[:, rows] = torch.randn_like(incoming[:, rows])
        function = partial(nsa.select, block_indices=indices)
        o, dq, dk, dv = with_gradients(function, q, k, v, incoming=incoming)

        def one_row(q, k, v, t):
            """The group's heads stand in as rows, so that k and v are not repeated."""
            listed = indices[0, t, :, :, None] == torch.arange(t + 1, device=device) // 64
            mask = listed.sum(1).double().log().to(torch.promote_types(q.dtype, torch.float32))
            by_group = q.unflatten(1, (heads, group)).transpose(1, 2)
            o = attention(by_group, k[:, : t + 1], v[:, : t + 1], mask=mask[:, None])
            return o.transpose(1, 2).flatten(1, 2)

        def sampled(q, k, v):
            return torch.stack([one_row(q[:, i], k, v, t) for i, t in enumerate(rows)], 1)

        exact, plain = (
            with_gradients(
                sampled, *(x.to(to) for x in (q[:, rows], k, v)), incoming=incoming[:, rows].to(to)
            )
            for to in (torch.float64, BF16)
        )
        for i, actual in enumerate((o[:, rows], dq[:, rows], dk, dv)):
            assert_accurate(f"result {i}", actual, exact[i], plain[i], 3 if i else 2)

    def test_slabs_that_outgrow_the_cache(self, device):
        """The gradients equal those of four calls, each with a quarter of the queries."""
        tokens, rows = 2**17, 8192
        q, k, v = qkv(device, BF16, rows, tokens, heads=16, size=128)
        indices = torch.randint((tokens - rows) // 64, (1, rows, 1, 8), device=device)
        incoming = torch.randn_like(q)

        def gradients(part):
            function = partial(nsa.select, block_indices=indices[:, part])
            return with_gradients(function, q[:, part], k, v, incoming=incoming[:, part])[1:]

        parts = [gradients(slice(i, i + rows // 4)) for i in range(0, rows, rows // 4)]
        dq, dk, dv = zip(*parts, strict=True)
        expected = torch.cat(dq, 1), *(torch.stack(x).float().sum(0) for x in (dk, dv))
        for actual, x in zip(gradients(slice(None)), expected, strict=True):
            assert (actual.float() - x).norm() < 2**-7 * x.float().norm()

    def test_long_lists(self, device):
        """Every token chooses from few blocks, so lists are cut into many items."""
        q, k, v = qkv(device, BF16, 2048, heads=32, kv_heads=2, size=128)
        check_select(q, k, v, any_indices(q, k[:, :256], 4, 64))

    def test_rows_past_element_2_to_the_31(self, device):
        q, k, v = qkv(device, BF16, 65, heads=16)
        memory = q.new_empty(65, 2**25 + 64)
        far = memory[None, :, :1024].unflatten(2, (16, 64)).copy_(q)
        function = partial(nsa.select, block_indices=same_indices(q, k, [0, 1]))
        torch.testing.assert_close(*(with_gradients(function, x, k, v) for x in (far, q)))
