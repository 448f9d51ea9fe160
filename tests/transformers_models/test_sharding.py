"""A patched model under FSDP2, in a group of one process."""

import socket

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.transformers_models.models import (
    Operations,
    assert_same,
    counting,
    pair,
    random_tokens,
    step,
)


@pytest.fixture
def shard(tmp_path, monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    mesh = init_device_mesh("cpu", (1,))
    yield lambda *modules, **options: [
        fully_shard(module, mesh=mesh, **options) for module in modules
    ]
    dist.destroy_process_group()


@pytest.mark.parametrize("reshard", [False, True])
@pytest.mark.parametrize("group", ["root", "own", "norm", "norm and embedding"])
def test_head_in_any_group(shard, group, reshard):
    patched, plain = pair("llama", tie_word_embeddings=group == "norm and embedding")
    tail = [patched.lm_head, patched.model.norm, patched.model.embed_tokens]
    tails = {"root": [], "own": tail[:1], "norm": [tail[:2]], "norm and embedding": [tail]}
    shard(*patched.model.layers, *tails[group], patched, reshard_after_forward=reshard)
    for _ in range(2):
        tokens = random_tokens("cpu")
        patched.zero_grad()
        output = patched(tokens, labels=tokens)
        assert output.logits is None
        output.loss.backward()
        gradients = {name: p.grad.full_tensor() for name, p in patched.named_parameters()}
        assert_same({"loss": output.loss, **gradients}, step(plain, tokens))


def test_head_in_accelerates_group_with_mixed_precision(shard):
    patched, plain = pair("gemma2", tie_word_embeddings=False)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16, torch.bfloat16)
    shard(
        [patched.model.norm, patched.lm_head],
        patched,
        mp_policy=policy,
        reshard_after_forward=False,
    )
    tokens = random_tokens("cpu")
    with Operations() as seen:
        patched(tokens, labels=tokens).loss.backward()
    ours = patched.lm_head.weight.grad.full_tensor()
    assert seen.linear_losses == 1
    theirs = step(plain, tokens)["lm_head.weight"]
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


@pytest.mark.parametrize("whole", [False, True])
def test_documents_are_found_once_although_inputs_are_cast(shard, whole):
    patched, _ = pair("llama", num_hidden_layers=3)
    model = patched if whole else patched.model
    shard(*patched.model.layers, model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    with Operations() as seen:
        model(random_tokens("cpu", 1), position_ids=counting(9, 10))
    assert seen.names.count("thinops::document_offsets") == 1
    assert seen.names.count("thinops::attention") == 3
