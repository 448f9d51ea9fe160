"""The patched loss under FSDP2, in a group of one process."""

import socket

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.transformers_models.models import assert_same, pair, random_tokens, step


@pytest.fixture
def shard(tmp_path, monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    mesh = init_device_mesh("cpu", (1,))
    yield lambda *modules: [fully_shard(module, mesh=mesh) for module in modules]
    dist.destroy_process_group()


def test_head_in_the_roots_group(shard):
    patched, plain = pair("llama")
    shard(*patched.model.layers, patched)
    tokens = random_tokens("cpu")
    loss = patched(tokens, labels=tokens).loss
    loss.backward()
    gradients = {name: p.grad.full_tensor() for name, p in patched.named_parameters()}
    assert_same({"loss": loss, **gradients}, step(plain, tokens))


def test_head_in_a_group_of_its_own(shard):
    patched, _ = pair("llama")
    shard(patched.lm_head, patched)
    with pytest.raises(NotImplementedError, match="FSDPLinear"):
        step(patched, random_tokens("cpu"))
