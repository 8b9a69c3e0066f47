"""Model code that no rule splits gives the plain result, or is refused by name."""

import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from perfkit.distributed.group import Group
from perfkit.layer_parallel.runtime import rank_sync
from tests.layer_parallel.models import CLASSES, IMAGE
from tests.layer_parallel.support import (
    Task,
    build,
    compare,
    own,
    refusal,
    run_cases,
    split_trainer,
    usual_batches,
)

pytestmark = pytest.mark.slow


class Around(nn.Module):
    """A convolution, then `code(self, x)`, then a classifier."""

    def __init__(self, code):
        super().__init__()
        self.code, self.conv, self.head = code, nn.Conv2d(3, 6, 3, padding=1), nn.Linear(6, CLASSES)
        self.other, self.norm, self.groups = (
            nn.Conv2d(6, 6, 3, padding=1),
            nn.BatchNorm2d(6),
            nn.GroupNorm(2, 6),
        )
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(6, 6, 1))
        self.tied = nn.Conv2d(6, 6, 3, padding=1)
        self.twin = nn.Conv2d(6, 6, 3, padding=2, dilation=2)
        self.twin.weight = self.tied.weight

    def forward(self, x):
        return self.head(self.code(self, self.conv(x)).mean((2, 3)))


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * torch.sigmoid(x)

    @staticmethod
    def backward(ctx, gradient):
        s = torch.sigmoid(*ctx.saved_tensors)
        return gradient * s * (1 + ctx.saved_tensors[0] * (1 - s))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class DoubledInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        x.mul_(2)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def write_through_a_view(net, x):
    x.flatten(1)[:, :200] *= 3
    x[:, 4].tanh_()
    return net.other(x)


def write_to_a_base(net, x):
    flat = x.view(len(x), -1)
    x.relu_()
    return flat.view_as(x)


def write_between_readers(net, x):
    x = x.flip(1)
    side = net.other(x * 2) + x
    return side + net.other(x.mul_(3))


def peek_without_gradients(net, x):
    with torch.no_grad():
        scale = x.abs().amax((1, 2, 3), keepdim=True)
    return net.other(x) / scale


def hook_the_gradient(net, x):
    x.register_hook(lambda gradient: gradient * 3)
    return net.other(x)


def penalise_the_gradient(net, x):
    x = x.flip(1)
    (slope,) = torch.autograd.grad(net.other(x).tanh().sum(), x, create_graph=True)
    return x + slope**2


def checkpointed(reentrant):
    def code(net, x):
        for _ in range(2):
            x = checkpoint(lambda y: net.norm(net.other(y)).relu(), x, use_reentrant=reentrant)
        return x

    return code


RIGHT = {
    "unknown ops": lambda net, x: net.other(net.groups(x).softmax(1).permute(0, 1, 3, 2)),
    "a gate": lambda net, x: x * F.adaptive_avg_pool2d(net.other(x), 1).sigmoid(),
    "numbers": lambda net, x: 1 - net.other(x * torch.sigmoid(1.7 * x) / 2).clamp(min=-0.2) ** 2,
    "a module called twice": lambda net, x: net.norm(net.other(net.norm(net.other(x)).flip(2))),
    "tied weights": lambda net, x: net.twin(net.tied(x).relu()),
    "a computed weight": lambda net, x: net.normed(x),
    "a weight read after its layer": lambda net, x: net.other(x) * net.conv.weight.square().sum(),
    "a weight read before its layer": lambda net, x: net.other.weight.norm() * net.other(x),
    "a custom Function": lambda net, x: net.other(Swish.apply(x.tanh_() * 2)),
    "a Function that returns its input": lambda net, x: net.other(Reversed.apply(x)),
    "TorchScript": lambda net, x: net.other(torch.jit.CompilationUnit("def f(x): return x.sin()\n").f(x)),
    "checkpoint": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
    **{code.__name__: code for code in (write_through_a_view, write_to_a_base, write_between_readers)},
    **{code.__name__: code for code in (peek_without_gradients, hook_the_gradient, penalise_the_gradient)},
}


def late_hook(net, x):
    y = net.other(x)
    x.retain_grad()
    return y


def change_a_weight_in_use(net, x):
    net.conv.weight.data.mul_(0.5)
    return x


def read_on_one_rank(net, x):
    if dist.get_rank() == 0:
        x.mean()
    return net.other(torch.ones(len(x), 6, 4, 4, dtype=x.dtype))


# Each would pair one layer's collectives with another's.
PARTED = {
    "a layer drawn by each rank": lambda net, x: (net.other, net.tied)[dist.get_rank()](x.flip(1)),
    "the same, on a split input": lambda net, x: (net.other, net.tied)[dist.get_rank()](x),
    "the same, in the middle": lambda net, x: net.twin((net.other, net.tied)[dist.get_rank()](x)),
    "an output that one rank reads": read_on_one_rank,
}
REFUSED = {
    "a number that differs by rank": lambda net, x: x * (1 + dist.get_rank()),
    "a Function that writes in place": lambda net, x: DoubledInPlace.apply(x).relu(),
    "a late hook": late_hook,
    "a weight changed in use": change_a_weight_in_use,
}

WINDOWS = {
    "strided and dilated": lambda: nn.Conv2d(3, 4, (3, 2), (3, 2), (2, 1), 2),
    "padded beyond the kernel": lambda: nn.Conv2d(3, 4, 1, 2, 9),
    "same": lambda: nn.Conv2d(3, 4, 5, padding="same"),
    "same, unevenly": lambda: nn.Conv2d(3, 4, 4, padding="same"),
    "reflected": lambda: nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"),
    "one output": lambda: nn.Conv2d(3, 4, IMAGE[1:]),
    "max, ceil": lambda: nn.MaxPool2d(3, 3, 1, ceil_mode=True),
    "average, ceil": lambda: nn.AvgPool2d(4, 3, 2, ceil_mode=True),
    "average without the padding": lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    "adaptive max": lambda: nn.AdaptiveMaxPool2d((5, None)),
}


class Windows(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.each = nn.Conv2d(3, 3, 1), nn.ModuleList(make() for make in WINDOWS.values())
        sizes = [layer(torch.zeros(1, *IMAGE)).numel() for layer in self.each]
        self.heads = nn.ModuleList(nn.Linear(size, CLASSES) for size in sizes)

    def forward(self, x):
        x = self.first(x)
        return sum(head(layer(x).flatten(1)) for layer, head in zip(self.each, self.heads, strict=True))


def depthwise():
    grouped = (
        nn.Conv2d(6, 12, 3, groups=6),
        nn.BatchNorm2d(12, affine=False),
        nn.Conv2d(12, 4, 3, 4, groups=2),
    )
    return nn.Sequential(nn.Conv2d(3, 6, 1), *grouped, nn.Flatten(), nn.Linear(24, CLASSES))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.attention = (
            nn.Embedding(9, 8, sparse=True),
            nn.MultiheadAttention(8, 2, batch_first=True),
        )
        self.mlp = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 13), nn.GELU(), nn.Linear(13, 8))
        self.unused, self.head = nn.Linear(2, 2), nn.Linear(8, CLASSES)

    def forward(self, x):
        x = self.embed((x.abs() * 4).long().clamp(max=8))
        x = x + self.attention(x, x, x)[0]
        return self.head(x + self.mlp(x))[:, 0]


def right(name):
    return compare(
        lambda: Around(RIGHT[name]), {"net.conv": "filter", "net.other": "height", "net.twin": "single"}
    )


def refused(name):
    model = build(lambda: Around(REFUSED[name]))
    return refusal(lambda: split_trainer({"net.conv": "filter"}).fit(model, own(usual_batches())))


def parted(name):
    model, plan = build(lambda: Around(PARTED[name])), {"net": "filter", "net.head": "sample"}
    return refusal(lambda: split_trainer(plan).fit(model, own(usual_batches())))


def left_waiting():
    group, rank_sync.WAIT_S = Group(torch.device("cpu"), timedelta(minutes=1)), 0.2
    message = refusal(lambda: rank_sync.check_ranks_in_sync(group, "reads")) if dist.get_rank() == 0 else None
    dist.barrier()
    return message


def penalise_after_batch_norm(net, x):
    x = net.norm(x).relu()
    y = net.other(x).relu_()
    (slope,) = torch.autograd.grad(y.tanh().sum(), x, create_graph=True)
    return y + slope**2


def after_batch_norm():
    return compare(lambda: Around(lambda net, x: net.other(net.norm(x).relu_()).relu_()), {})


def twice_derived():
    return compare(lambda: Around(penalise_after_batch_norm), {})


def windows(by):
    return compare(Windows, {"net.each": by, "net.heads": "channel"})


def grouped():
    return compare(depthwise, {"net.0": "filter"})


def named_layout_preserving():
    return compare(depthwise, {"net.2": "width", "net.5": "single"})


def transformer():
    def make():
        return Task(Transformer(), lambda weights: torch.optim.SGD(weights, lr=0.1))

    return compare(make, {"net.mlp.1": "filter", "net.head": "single"}, usual_batches((4,)))


def kept_by_a_hook():
    model, kept = build(lambda: Around(lambda net, x: net.other(x))), []
    model.net.conv.register_forward_hook(lambda *seen: kept.append(seen[2]))
    data = own(usual_batches(steps=1))
    expected = F.conv2d(next(iter(data))[0], model.net.conv.weight, model.net.conv.bias, padding=1).detach()
    split_trainer({"net.conv": "filter"}).fit(model, data)
    return dist.get_rank() == 1 or torch.allclose(kept[0], expected)  # One rank alone can read it.


def dropped():
    model, kept = build(lambda: Around(lambda net, x: kept.append(F.dropout(x.exp(), 0.25)) or kept[-1])), []
    torch.manual_seed(0)
    split_trainer({"net.conv": "filter"}).fit(model, own(usual_batches(steps=1)))
    return kept[0].detach() == 0


def ragged():
    model, data = build(lambda: Around(lambda net, x: x)), usual_batches((3, 5 + dist.get_rank(), 5))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        split_trainer({"net.conv": "filter"}).fit(model, own(data))
    return str([str(warning.message) for warning in caught]), model.net.conv.weight.detach()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    cases = {name: (right, name) for name in RIGHT} | {name: (refused, name) for name in REFUSED}
    cases |= {by: (windows, by) for by in ("height", "width")}
    cases |= {name: (parted, name) for name in PARTED}
    others = grouped, named_layout_preserving, transformer, kept_by_a_hook, dropped, ragged
    others += after_batch_norm, twice_derived, left_waiting
    return run_cases(2, cases | {case.__name__: (case,) for case in others}, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", RIGHT)
def test_unusual_code_gives_the_plain_result(results, name):
    for rank in results[name]:
        assert rank.difference < 1e-9
        assert rank.plan.splits()["net.conv", "conv", 0].by == "filter"


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_right_is_refused_by_name(results, name):
    assert all("'net.conv" in message and '"sample"' in message for message in results[name]), results[name]


@pytest.mark.parametrize("name", PARTED)
def test_ranks_that_part_ways_are_stopped_and_told_where(results, name):
    for message in results[name]:
        assert message.startswith("Rank 0 r") and "where rank 1 r" in message and "'net.other'" in message


def test_layers_after_batch_norm_give_the_plain_result(results):
    for rank in results["after_batch_norm"] + results["twice_derived"]:
        assert rank.difference < 1e-9


def test_a_rank_that_reads_alone_does_not_wait_for_ever(results):
    assert "Rank 0 reads, and the others have failed or are elsewhere" in results["left_waiting"][0]


@pytest.mark.parametrize("by", ["height", "width"])
def test_halos_of_every_kind_of_window(results, by):
    for rank in results[by]:
        assert rank.difference < 1e-9
        split = [layer.split.by for layer in rank.plan.layers if layer.module.startswith("net.each")]
        assert split == ["sample" if name == "same, unevenly" else by for name in WINDOWS]


def test_an_omitted_module_follows_its_input(results):
    for rank in results["grouped"]:
        assert rank.difference < 1e-9
        assert [layer.split.by for layer in rank.plan.layers] == ["filter"] * 3 + ["channel"]
        assert {rank.held[f"net.{at}.weight"] for at in (0, 1, 3, 5)} == {0.5}


def test_a_mapping_may_name_a_module_without_a_layer_of_its_own(results):
    for rank in results["named_layout_preserving"]:
        assert rank.difference < 1e-9
        assert [layer.split.by for layer in rank.plan.layers] == ["sample", "sample", "width", "single"]


def test_linear_layers_split_over_tokens_beside_attention(results):
    for rank in results["transformer"]:
        assert rank.difference < 1e-9
        assert [layer.split.by for layer in rank.plan.layers if layer.op == "linear"] == [
            "filter",
            "channel",
            "single",
        ]


def test_a_weight_that_other_code_reads_stays_whole_with_a_warning(results):
    for rank in results["a weight read after its layer"]:
        assert rank.held["net.conv.weight"] == 1 and "'net.conv.weight' is read outside" in rank.warnings


def test_a_named_module_that_was_not_split_is_reported(results):
    assert all("split nothing in 'net.other'" in rank.warnings for rank in results["checkpoint"])


def test_an_output_that_the_model_keeps_is_whole_after_the_step(results):
    assert all(results["kept_by_a_hook"])


def test_dropout_draws_each_part_apart_on_ranks_with_one_seed(results):
    mask = torch.cat(results["dropped"]).double()
    assert mask.mean() == pytest.approx(0.25, abs=0.03)
    assert (mask[:, :3] * mask[:, 3:]).mean() == pytest.approx(0.25**2, abs=0.03)


def test_inputs_of_another_shape_on_each_rank_run_as_under_ddp(results):
    (said, ours), (_, theirs) = results["ragged"]
    assert "'net.conv' has another shape on each rank" in said and torch.equal(ours, theirs)
