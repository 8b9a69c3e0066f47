"""Deferred logits give each loss its plain value and gradients, in a fraction of the memory."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from perfkit.errors import PerfkitError
from perfkit.measure.memory import MemoryMeter
from perfkit.memory.techniques.tiled_loss.contents import Tiling
from perfkit.memory.techniques.tiled_loss.deferred import DeferredTensor
from perfkit.memory.techniques.tiled_loss.projections import DeferredProjections
from perfkit.recompute import raw_access

BATCH, LENGTH, WIDTH, WORDS = 4, 67, 8, 1003


def flat(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, WORDS), labels.reshape(-1), **options)


def known(labels):
    return labels.clamp(min=0)


def shifted(logits, labels):
    return flat(logits[..., :-1, :].contiguous(), labels[..., 1:])


def gathered(logits, labels):
    picked = torch.gather(logits.log_softmax(-1), -1, known(labels)[..., None]).squeeze(-1)
    return -(picked * (labels >= 0)).sum() / (labels >= 0).sum()


def indexed(logits, labels):
    rows = logits.view(-1, WORDS).log_softmax(1)
    return -rows[torch.arange(len(rows)), known(labels).view(-1)].mean()


def with_accuracy(logits, labels):
    return (
        flat(logits, labels) + (logits.argmax(-1) == labels).double().mean() + logits.topk(3)[1].sum() * 1e-9
    )


def smoothed_by_hand(logits, labels):
    logs = logits.log_softmax(dim=-1)
    return 0.9 * F.nll_loss(logs.flatten(0, 1), labels.flatten()) - 0.1 * logs.mean(dim=-1).mean()


def with_entropy(logits, labels):
    return flat(logits, labels) + (logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()


BIT_IDENTICAL = {
    "mean": flat,
    "sum": lambda logits, labels: flat(logits, labels, reduction="sum"),
    "each": lambda logits, labels: flat(logits, labels, reduction="none").square().mean(),
    "shifted": shifted,
    "masked rows": lambda logits, labels: F.cross_entropy(logits[labels >= 0], labels[labels >= 0]),
    "time first": lambda logits, labels: flat(logits.transpose(0, 1), labels.t()),
    "temperature": lambda logits, labels: flat(logits / 0.7, labels),
    "gathered": gathered,
    "indexed": indexed,
    "accuracy": with_accuracy,
}
ROUNDED = {
    "smoothed": lambda logits, labels: flat(logits, labels, label_smoothing=0.1),
    "smoothed by hand": smoothed_by_hand,
    "weighted": lambda logits, labels: flat(logits, labels, weight=torch.linspace(1, 2, WORDS).double()),
    "z-loss": lambda logits, labels: flat(logits, labels) + 1e-2 * logits.logsumexp(-1).square().mean(),
    "soft cap": lambda logits, labels: flat(torch.tanh(logits / 3) * 3, labels),
    "classes second": lambda logits, labels: F.cross_entropy(logits.transpose(1, 2), labels),
    "entropy": with_entropy,
    "a word's bias": lambda logits, labels: flat(logits + torch.linspace(0, 1, WORDS), labels),
}


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return torch.from_numpy(tensor.detach().numpy() * 2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def written(logits, labels):
    before = flat(logits * 2, labels)
    logits[:, 3, 5:9] = 0
    logits.unsqueeze_(0).mul_(0.5)
    return before + flat(logits, labels)


def hooked(logits, labels):
    loss = flat(logits, labels)
    logits.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    return loss


def with_a_penalty(logits, labels):
    loss = flat(logits, labels)
    return loss + torch.autograd.grad(loss, logits, create_graph=True)[0].square().sum()


NEED_REAL_LOGITS = {
    "some words": lambda logits, labels: flat(logits, labels) + logits[..., 7].mean() + logits[..., :9].std(),
    "cumulative": lambda logits, labels: flat(logits.cumsum(1), labels),
    "custom Function": lambda logits, labels: flat(Double.apply(logits), labels),
    "written": written,
    "hooked": hooked,
    "penalty": with_a_penalty,
    "repeated rows": lambda logits, labels: flat(logits[torch.tensor([0, 0, 2, 1])], labels),
    "chunks": lambda logits, labels: sum(map(flat, logits.chunk(2), labels.chunk(2))),
    "checkpointed": lambda logits, labels: checkpoint(flat, logits, labels, use_reentrant=False),
    "nothing counts": lambda logits, labels: flat(
        logits[labels < -500], labels[labels < -500], reduction="sum"
    ),
}


def job(dtype=torch.float64):
    torch.manual_seed(0)
    labels = torch.randint(WORDS, (BATCH, LENGTH))
    labels[1, 40:] = -100
    head = nn.Linear(WIDTH, WORDS, dtype=dtype)
    return head, torch.randn(BATCH, LENGTH, WIDTH, dtype=dtype, requires_grad=True), labels


def deferring(tiles_the_product, exact=False, fuses=False):
    wants = lambda site, nbytes: tiles_the_product if site[1] == WORDS else None  # noqa: E731
    return DeferredProjections(Tiling(exact, fuses=fuses), wants)


def results(loss_of, context, project=nn.Linear.__call__, dtype=torch.float64, autocast=False):
    """Returns the loss and the gradients, and the peak as a multiple of the logits."""
    head, hidden, labels = job(dtype)
    meter = MemoryMeter(head)
    assert meter.start()
    try:
        with context, torch.autocast("cpu", enabled=autocast):
            loss = loss_of(project(head, hidden), labels)
        loss.backward()
    finally:
        peak = meter.stop().activation_bytes["cpu"]
    gradients = [tensor.grad for tensor in (hidden, head.weight, head.bias) if tensor.grad is not None]
    return [loss.detach(), *gradients], peak / (BATCH * LENGTH * WORDS * dtype.itemsize)


def plain(loss_of, **options):
    return results(loss_of, deferring(None), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", BIT_IDENTICAL)
def test_one_copy_of_the_logits_gives_the_same_bits(name, dtype):
    context = deferring(False, exact=True)
    (ours, peak), (theirs, plain_peak) = (
        results(BIT_IDENTICAL[name], context, dtype=dtype),
        plain(BIT_IDENTICAL[name], dtype=dtype),
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    copies = 2 if name == "time first" else 1  # Rows in another order cannot replace the logits.
    assert peak < copies + 0.6 <= plain_peak and not context.tiling.logits[0].is_rounded


@pytest.mark.parametrize("name", [*BIT_IDENTICAL, *ROUNDED])
def test_a_tiled_product_needs_no_copy_and_only_rounds(name):
    loss_of = (BIT_IDENTICAL | ROUNDED)[name]
    ours, peak = results(loss_of, context := deferring(True))
    torch.testing.assert_close(ours, plain(loss_of)[0], rtol=1e-9, atol=1e-13)
    assert peak < 0.9
    (logits,) = context.tiling.logits
    assert logits.is_reduced and not logits.is_needed_whole


def after_another_loss(logits, labels):
    scores = logits.flatten(0, 1).log_softmax(1)
    F.nll_loss(scores, labels.flatten().flip(0))
    return F.nll_loss(scores, labels.flatten())


FUSED = {
    **{name: BIT_IDENTICAL[name] for name in ("mean", "sum", "shifted", "masked rows", "time first")},
    **{name: ROUNDED[name] for name in ("weighted", "classes second")},
    "scaled": lambda logits, labels: flat(logits, labels).exp() / -7,
    "all ignored": lambda logits, labels: flat(logits, torch.full_like(labels, -100)).nan_to_num(),
}
ALL_LOSSES = BIT_IDENTICAL | ROUNDED | NEED_REAL_LOGITS | FUSED | {"after another": after_another_loss}


@pytest.mark.parametrize("name", ALL_LOSSES)
def test_a_plain_cross_entropy_projects_once_and_any_other_loss_stays_right(name):
    ours, peak = results(ALL_LOSSES[name], context := deferring(True, fuses=True))
    torch.testing.assert_close(ours, plain(ALL_LOSSES[name])[0], rtol=1e-9, atol=1e-13)
    (logits,) = context.tiling.logits
    assert logits.can_be_fused == (name in FUSED or name == "accuracy")
    assert name not in FUSED or (logits.rows_computed < 1.001 and peak < 0.5)


@pytest.mark.parametrize("name", [*ROUNDED, *NEED_REAL_LOGITS])
def test_exact_gives_the_same_bits_whatever_the_loss(name):
    loss_of = (ROUNDED | NEED_REAL_LOGITS)[name]
    torch.testing.assert_close(results(loss_of, deferring(False, True))[0], plain(loss_of)[0], rtol=0, atol=0)


@pytest.mark.parametrize("tiles_the_product", [False, True])
@pytest.mark.parametrize("name", NEED_REAL_LOGITS)
def test_any_other_code_gets_the_real_values(name, tiles_the_product):
    ours = results(NEED_REAL_LOGITS[name], deferring(tiles_the_product))[0]
    torch.testing.assert_close(ours, plain(NEED_REAL_LOGITS[name])[0], rtol=1e-9, atol=1e-13)


def test_an_operand_that_is_written_later_counts_as_it_was():
    def forward_only(context):
        head, hidden, labels = job()
        bias = torch.linspace(0, 1, WORDS)
        with context:
            shifted_logits = head(hidden) + bias
            bias.zero_()
            return flat(shifted_logits, labels)

    torch.testing.assert_close(forward_only(deferring(True)), forward_only(deferring(None)))


HEADS = {
    "@": lambda head, hidden: hidden @ head.weight.T,
    "matmul": lambda head, hidden: torch.matmul(hidden, head.weight.t()) + head.bias,
    "addmm": lambda head, hidden: torch.addmm(head.bias, hidden.flatten(0, 1), head.weight.t()),
    "einsum": lambda head, hidden: torch.einsum("btd, vd -> btv", hidden, head.weight),
    "normalised": lambda head, hidden: F.linear(hidden, weight=F.normalize(head.weight)),
    "frozen": lambda head, hidden: head.requires_grad_(False)(hidden),
    "with an adapter": lambda head, hidden: head(hidden) + F.linear(hidden[..., :2], head.weight[:, :2]),
}


@pytest.mark.parametrize("name", HEADS)
def test_heads_written_by_hand_are_tiled(name):
    ours, peak = results(flat, deferring(True), HEADS[name])
    torch.testing.assert_close(ours, plain(flat, project=HEADS[name])[0], rtol=1e-9, atol=1e-13)
    assert peak < 1 or name == "matmul"  # The bias's gradient is a sum over the rows.


def test_a_checkpointed_head_is_left_alone():
    def project(head, hidden):
        return checkpoint(head, hidden, use_reentrant=False)

    ours = results(flat, context := deferring(True), project)[0]
    torch.testing.assert_close(ours, plain(flat, project=project)[0], rtol=0, atol=0)
    assert not context.tiling.logits


def test_autocast():
    options = {"dtype": torch.float32, "autocast": True}
    theirs, plain_peak = plain(flat, **options)
    stored, stored_peak = results(flat, deferring(False, exact=True), **options)
    torch.testing.assert_close(stored, theirs, rtol=0, atol=0)
    for fuses in (False, True):
        tiled, tiled_peak = results(flat, deferring(True, fuses=fuses), **options)
        assert all((own - each).norm() < 1e-2 * each.norm() for own, each in zip(tiled, theirs, strict=True))
        assert tiled_peak < stored_peak < plain_peak / 2


@pytest.mark.parametrize("tiles_the_product", [False, True])
def test_logits_that_the_user_keeps_stay_right_after_the_update(tiles_the_product):
    head, hidden, labels = job()
    expected = head(hidden).detach()
    with deferring(tiles_the_product) as context:
        logits = head(hidden)
        loss, kept = flat(logits, labels), logits.detach()[1:]
    del logits
    loss.backward()
    context.tiling.before_update([head.weight])
    torch.optim.SGD(head.parameters(), 1.0).step()
    assert type(kept) is DeferredTensor
    for copied in (kept, copy.deepcopy(kept), pickle.loads(pickle.dumps(kept)), torch.tensor(kept.tolist())):
        torch.testing.assert_close(copied + 0, expected[1:].to(copied.dtype))
    assert str(kept) == str(expected[1:])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_may_overwrite_the_operands(mode):
    head, hidden, _ = job()
    expected = head(hidden).detach()
    with deferring(True), mode():
        logits = head(own := hidden.clone())
        own.zero_(), head.weight.zero_()
    assert type(logits) is DeferredTensor
    torch.testing.assert_close(logits.sum(-1), expected.sum(-1))


@pytest.mark.parametrize("is_an_arrays", [False, True])
@pytest.mark.parametrize("when", ["before the loss", "after the loss"])
@pytest.mark.parametrize("fuses", [False, True])
def test_a_write_through_data_reaches_the_gradients_and_not_the_logits(fuses, when, is_an_arrays):
    def results(context):
        head, hidden, labels = job()
        if is_an_arrays:
            head.weight.data = torch.from_numpy(head.weight.detach().numpy().copy())
        with raw_access.watched(), context:
            logits = head(own := hidden * 1)
            loss = flat(logits, labels) if when == "after the loss" else None
            head.weight.data.mul_(0.5), own.data.add_(1)
            loss = flat(logits, labels) if loss is None else loss
        loss.backward()
        return loss, hidden.grad, head.weight.grad

    torch.testing.assert_close(results(deferring(True, fuses=fuses)), results(deferring(None)))


def test_a_write_to_a_weight_that_cannot_be_copied_on_write_is_refused():
    head, hidden, _ = job()
    head.weight.data = torch.from_numpy(head.weight.detach().numpy().copy())
    with deferring(True), torch.no_grad():
        logits = head(hidden)
        head.weight.zero_()
    with pytest.raises(PerfkitError, match="changed in place"):
        logits.sum()


@pytest.mark.parametrize("tiles_the_product", [False, True])
def test_backward_twice(tiles_the_product):
    head, hidden, labels = job()
    with deferring(tiles_the_product):
        loss = flat(head(hidden), labels)
    first, second = (torch.autograd.grad(loss, hidden, retain_graph=keeps)[0] for keeps in (True, False))
    torch.testing.assert_close(first, second)
    torch.testing.assert_close(first, plain(flat)[0][1])


@pytest.mark.parametrize("tiles_the_product", [False, True])
def test_inference_mode(tiles_the_product):
    head, hidden, labels = job()
    with torch.inference_mode(), deferring(tiles_the_product):
        logits = head(hidden * 1)
        loss = shifted(logits.float(), labels)
        assert logits.contents.real is None
    torch.testing.assert_close(loss, shifted(head(hidden).float(), labels))
