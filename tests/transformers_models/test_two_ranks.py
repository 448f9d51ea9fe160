"""Tensor parallelism, and accelerate's FSDP2 groups, on two gloo ranks."""

import copy
import os
import socket
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from tests.transformers_models.models import assert_same, build, random_tokens, step
from thinops.compat import patch_transformers


def check(model, plain, forms=False):
    tokens = random_tokens("cpu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = step(model.train(), tokens)
    assert any("whole logits" in str(w.message) for w in caught) == forms
    whole = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in results.items()}
    assert_same(whole, step(plain, tokens))


def run_rank(rank, folder):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, WORLD_SIZE="2")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)

    for tied in (False, True):
        plain = build("gemma2", vocab_size=98, tie_word_embeddings=tied)
        plain.save_pretrained(folder / str(tied))
        dist.barrier()
        split = transformers.distributed.DistributedConfig(tp_size=2)
        model = type(plain).from_pretrained(folder / str(tied), distributed_config=split)
        assert isinstance(model.lm_head.weight, DTensor)
        check(patch_transformers(model), plain)

    for classes in (98, 97):
        plain = build("llama", vocab_size=classes)
        model = patch_transformers(copy.deepcopy(plain))
        parallelize_module(model, mesh, {"lm_head": ColwiseParallel(output_layouts=Replicate())})
        check(model, plain, forms=classes == 97)

    model = patch_transformers(copy.deepcopy(plain))
    for group in (*model.model.layers, [model.model.norm, model.lm_head], model):
        fully_shard(group, mesh=mesh, reshard_after_forward=True)
    check(model, plain)
    dist.destroy_process_group()


@pytest.mark.slow
def test_the_head_is_split_or_sharded(tmp_path, monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(run_rank, (tmp_path,), 2)
