"""The example trains as the same model does on the references, alone and in several processes."""

import re
import socket

import pytest
import torch
import torch.distributed as dist

from examples import train
from examples.model import Cache
from tests.processes import LOOPBACK, run_python, run_ranks
from thinops.nn import _conv, _loss, _nsa
from thinops.reference import conv, loss, nsa
from tools.extension import ROOT

# Six blocks of keys, of which top-k keeps four.
TINY = ["--width=32", "--heads=2", "--context=96", "--batch=2", "--steps=12", "--log-every=1"]
SHORT = ["--batch=4", "--steps=4", "--device=cpu"]


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "squares.txt"
    path.write_text("".join(f"{n} squared is {n * n}.\n" for n in range(300)))
    return path


def losses_in(output):
    return torch.tensor([float(x) for x in re.findall(r"^step \d+ loss (.*)", output, re.M)])


def trained_losses(capsys, *arguments):
    train.main([*TINY, "--generate=8", *map(str, arguments)])
    return losses_in(capsys.readouterr().out)


def use_references(monkeypatch):
    def without(reference, *options):
        return lambda *args, **kwargs: reference(
            *args, **{name: value for name, value in kwargs.items() if name not in options}
        )

    linear_loss = without(
        loss.linear_cross_entropy, "memory_budget", "skip_ignored", "process_group"
    )
    monkeypatch.setattr(_conv, "causal_conv1d", without(conv.causal_conv1d, "process_group"))
    monkeypatch.setattr(_nsa, "parallel_nsa", nsa.parallel_nsa)
    monkeypatch.setattr(_loss, "linear_cross_entropy", linear_loss)


@pytest.mark.large
@pytest.mark.parametrize(
    ("attention", "mixed", "tolerance"),
    [("fla", False, 1e-4), ("fla", True, 1e-2), ("paper", False, 1e-4)],
)
def test_loss_follows_the_references(
    device, text, capsys, monkeypatch, attention, mixed, tolerance
):
    """The references run in fp32 both times."""

    def run(autocast):
        precision = torch.autocast(device.type, torch.bfloat16, enabled=autocast)
        monkeypatch.setattr(train, "mixed_precision", lambda _: precision)
        return trained_losses(capsys, text, "--device", device.type, "--attention", attention)

    ours = run(mixed)
    use_references(monkeypatch)
    assert len(ours) == 12 and ours[-1] < 0.8 * ours[0]
    torch.testing.assert_close(ours, run(False), rtol=tolerance, atol=0)


@pytest.mark.large
@torch.no_grad()
def test_caches_give_the_logits_of_the_whole_text(device, text):
    model = train.build(train.parse([str(text), *TINY, "--device", device.type]))
    tokens = torch.randint(256, (2, 100), device=device)
    caches = [Cache() for _ in model.blocks]
    model(tokens[:, :90], caches=caches)
    for end in range(91, 101):
        logits = model(tokens[:, end - 1 : end], caches=caches)
        torch.testing.assert_close(logits, model(tokens[:, :end]), rtol=1e-4, atol=1e-4)
    written = model.generate(tokens, 2, temperature=1e-6)
    assert torch.equal(written[:, -1], model(written[:, :-1]).argmax(-1))


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.mark.slow
def test_torchrun_with_fsdp_and_shared_sequences(text, capsys):
    model = "--device=cpu", "--attention=paper"
    done = run_python(
        *("-m", "torch.distributed.run", "--nproc-per-node", 2),
        *("--master-addr", "127.0.0.1", "--master-port", free_port()),
        *("-m", "examples.train", text, *TINY, *model, "--generate=8"),
        *("--parallel=fsdp", "--context-ranks=2"),
        cwd=ROOT,
        GLOO_SOCKET_IFNAME=LOOPBACK,
    )
    alone = trained_losses(capsys, text, *model)
    torch.testing.assert_close(losses_in(done.stdout), alone, rtol=1e-4, atol=0)


def train_in_a_rank(text, alone):
    train.RANK, train.RANKS = dist.get_rank(), dist.get_world_size()
    tokens = torch.tensor(list(text.read_bytes()), dtype=torch.uint8)
    for parallel, sharing in ("ddp", 1), ("ddp", 4), ("fsdp", 1), ("fsdp", 2):
        split = f"--parallel={parallel}", f"--context-ranks={sharing}"
        options = train.parse([str(text), *TINY, *SHORT, *split])
        model = train.distribute(train.build(options), options)
        losses = torch.stack(list(train.train(model, tokens, options)))
        dist.all_reduce(losses)
        torch.testing.assert_close(losses.tolist(), alone, rtol=1e-4, atol=0)


@pytest.mark.slow
def test_four_processes_equal_one(text, capsys):
    run_ranks(4, train_in_a_rank, text, trained_losses(capsys, text, *SHORT).tolist())


@pytest.mark.parametrize(
    ("option", "message"),
    [("--context=100000", "more than 100000 bytes"), ("--context-ranks=2", "the 1 processes")],
)
def test_bad_options(text, capsys, option, message):
    with pytest.raises(SystemExit):
        train.main([str(text), option])
    assert message in capsys.readouterr().err
