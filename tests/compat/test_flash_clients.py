"""The real transformers and ring-flash-attn, on the flash-attn adapter."""

import importlib.util
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import thinops
from tests.processes import run_python

models = pytest.importorskip("tests.transformers_models.models")


@pytest.fixture
def installed():
    thinops.compat.install()
    yield
    thinops.compat.uninstall()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def pair(request, installed):
    """Gemma 2, for its window and soft cap, loaded with flash_attention_2 and with eager."""
    plain = models.build("gemma2", request.param)
    config = type(plain.config).from_dict(plain.config.to_dict())
    load = models.transformers.AutoModelForCausalLM.from_config
    flash = load(config, attn_implementation="flash_attention_2").to(request.param)
    flash.load_state_dict(plain.state_dict())
    return flash, plain


def test_transformers_trains_on_whole_padded_and_packed_batches(pair):
    flash, plain = pair
    tokens = models.random_tokens(flash.device)
    with models.Operations() as operations:
        models.assert_same(models.step(flash, tokens), models.step(plain, tokens))
    assert "thinops::attention_backward" in operations.names

    mask = torch.arange(19, device=flash.device) < tokens.new_tensor([[19], [11]])
    padded = {"attention_mask": mask, "labels": tokens.where(mask, -100)}
    models.assert_same(models.step(flash, tokens, **padded), models.step(plain, tokens, **padded))

    positions = models.counting(12, 7).to(flash.device)
    logits = flash(tokens[:1], position_ids=positions, use_cache=False).logits
    models.assert_same(logits, models.alone(plain, tokens[:1], [12, 7]))


def test_transformers_generates(pair):
    tokens = models.random_tokens(pair[0].device, length=9)
    mask = torch.arange(9, device=tokens.device) >= tokens.new_tensor([[0], [4]])
    options = {"attention_mask": mask.long(), "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(*(model.eval().generate(tokens, **options) for model in pair))


def test_uninstall_gives_transformers_its_checks_back():
    module = importlib.import_module("transformers.modeling_flash_attention_utils")

    def state():
        return dict(vars(module)), dict(module.FLASH_ATTENTION_COMPATIBILITY_MATRIX[2])

    before = state()
    thinops.compat.install()
    assert state() != before
    thinops.compat.install(real=["flash_attn"])
    assert state() == before
    thinops.compat.uninstall()


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("ring_flash_attn"), reason="no ring-flash-attn")
def test_ring_attention_on_two_ranks(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))

    def run(rank):
        arguments = "-m", "tests.compat.ring_ranks", rank, tmp_path / "store"
        run_python(*arguments, cwd=Path(__file__).parents[2], GLOO_SOCKET_IFNAME=loopback)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, range(2)))
