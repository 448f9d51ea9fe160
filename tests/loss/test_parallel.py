"""Vocabulary parallelism: two gloo processes on loopback against the unsharded result."""

import datetime
import functools
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import thinops
from tests import integration
from tests.loss.helpers import OPTIONS, budget_for, head, realise, trainable

RANKS, CLASSES = 2, 202


def own(x, dim):
    return x.chunk(RANKS, dim)[dist.get_rank()]


def first(result):
    return result[0] if isinstance(result, tuple) else result


def assert_same(sharded, whole):
    torch.testing.assert_close(sharded, whole)
    incoming = torch.randn_like(first(whole))
    torch.autograd.backward([first(sharded), first(whole)], [incoming, incoming])


def check_logits(options, device):
    x, target, weight, _ = head((2, 6), CLASSES, 16, torch.float32, device)
    logits = x @ weight.T
    logits[0, 0, [5, CLASSES - 5]] = 9  # l2warp's maximum is tied across the ranks
    logits, shard = trainable(logits, own(logits, -1))
    assert_same(
        thinops.cross_entropy(shard, target, process_group=dist.group.WORLD, **options),
        thinops.cross_entropy(logits, target, **options),
    )
    torch.testing.assert_close(shard.grad, own(logits.grad, -1))


def check_linear(options, device, chunk):
    whole = x, target, weight, bias = trainable(*head((2, 6), CLASSES, 16, torch.float32, device))
    shard = trainable(x, target, own(weight, 0), own(bias, 0))
    ours = {"process_group": dist.group.WORLD, "memory_budget": budget_for(chunk, shard[2])}
    assert_same(
        thinops.linear_cross_entropy(*shard, **ours, **options),
        thinops.linear_cross_entropy(*whole, **options),
    )
    expected = [x.grad, None, own(weight.grad, 0), own(bias.grad, 0)]
    torch.testing.assert_close([t.grad for t in shard], expected)


def outputs_of(name, x, target, weight, bias, teacher, **options):
    """One tensor from each of the three functions."""
    if name == "loss":
        return thinops.linear_cross_entropy(x, target, weight, bias, reduction="none", **options)
    if name == "log_probs":
        several = torch.stack([target, target.flip(0)], -1)
        result = thinops.linear_log_probs(x, several, weight, bias, **options)
        return torch.cat(
            [result.log_probs, torch.stack([*result[1:3], result.argmax.float()], -1)], -1
        )
    return thinops.linear_divergence(x, weight, x.flip(0), teacher, bias=bias, beta=name, **options)


def check_output_layer(name, device):
    """With a process group, and with DTensors."""
    x, target, weight, bias = head((2, 6), CLASSES, 16, torch.float32, device)
    teacher, mesh = torch.randn_like(weight) / 4, DeviceMesh.from_group(dist.group.WORLD, device)
    for group in (dist.group.WORLD, None):
        whole = trainable(x, target, weight, bias, teacher)
        shard = trainable(x, target, *(own(t, 0) for t in whole[2:]))
        given = [t if group else DTensor.from_local(t, mesh, [Shard(0)]) for t in shard[2:]]
        options = {"process_group": group, "memory_budget": budget_for(10, shard[2])}
        assert_same(outputs_of(name, *shard[:2], *given, **options), outputs_of(name, *whole))
        expected = [whole[0].grad, None, own(whole[2].grad, 0), own(whole[3].grad, 0), None]
        torch.testing.assert_close([t.grad for t in shard], expected)


def check_other_dtensors():
    x, target, weight, bias = head((6,), CLASSES, 16, torch.float32, "cpu")
    spread = functools.partial(
        distribute_tensor, device_mesh=DeviceMesh.from_group(dist.group.WORLD, "cpu")
    )
    by_class, by_column = (spread(weight, placements=[Shard(dim)]) for dim in (0, 1))
    for name in ("loss", "log_probs", 0.0):
        for inputs, error, message in (
            ((x, target, by_column, None), TypeError, r"\(Shard\(0\),\).*weight.full_tensor"),
            ((x, target, spread(weight), None), TypeError, "weight.full_tensor"),
            ((spread(x), target, by_class, None), TypeError, "pass x.full_tensor"),
            ((x, target, by_class, bias), TypeError, "both be DTensors"),
            ((x, target, spread(weight[1:], placements=[Shard(0)]), None), ValueError, "pad the"),
        ):
            with pytest.raises(error, match=message):
                outputs_of(name, *inputs, weight)


def check_compiled(device):
    x, target, weight, _ = head((6,), CLASSES, 16, torch.float32, device)
    criterion = thinops.nn.FusedLinearCrossEntropyLoss(process_group=dist.group.WORLD)
    integration.assert_compiles(criterion, x, target, own(weight, 0), backend="aot_eager")


def check_unequal_shards(device):
    logits = torch.zeros(3, 4 + dist.get_rank(), device=device)
    target = torch.zeros(3, dtype=torch.int64, device=device)
    if device == "cpu":
        with pytest.raises(ValueError, match="equally many classes, got 4 on rank 0 and 5"):
            thinops.cross_entropy(logits, target, process_group=dist.group.WORLD)
    else:
        assert thinops.cross_entropy(logits, target, process_group=dist.group.WORLD).isnan()


def run_rank(rank, store, device):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", timeout, RANKS, rank)
    torch.manual_seed(0)
    for name in ("plain", "smoothing", "all", "all_none"):
        options = realise(OPTIONS[name], CLASSES, device)
        check_logits(options, device)
        for chunk in (5, 12):
            check_linear(options, device, chunk)
    check_linear({"skip_ignored": True}, device, 5)
    for name in ("loss", "log_probs", 0.0, 0.5):
        check_output_layer(name, device)
    check_unequal_shards(device)
    if device == "cpu":
        check_other_dtensors()
        check_compiled(device)
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_two_ranks(place, tmp_path, monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath)
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store", place), RANKS)
