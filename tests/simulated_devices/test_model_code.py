"""Code in `forward` that a change of device could break, or silently change."""

import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

from perfkit.placement.assignment import assign
from perfkit.placement.placed_model import PlacedModel
from tests.support.placement import scatter


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, left, scale, constant, right):
        ctx.save_for_backward(left, right)
        return left * right

    @staticmethod
    def backward(ctx, gradient):
        left, right = ctx.saved_tensors
        return gradient * right, None, None, gradient * left


class Collect(nn.Linear):
    def forward(self, features):
        features.append(super().forward(features[0]))


class Unsqueeze(nn.Module):
    def forward(self, x):
        x.unsqueeze_(0)


class Parts(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.code = code
        self.a, self.b, self.collect = nn.Linear(4, 4), nn.Linear(4, 4), Collect(4, 4)
        self.relu, self.same, self.unsqueeze = nn.ReLU(inplace=True), nn.Identity(), Unsqueeze()
        self.norm, self.table = nn.BatchNorm1d(4), nn.Embedding(3, 4)
        self.attention, self.rnn = nn.MultiheadAttention(4, 2), nn.RNN(4, 4)
        self.weight, self.plain_tensor = nn.Parameter(torch.randn(4, 4)), torch.randn(4)

    def forward(self, x):
        return self.code(self, x)


def functional_code(m, x):
    joined = torch.cat([m.a(x), m.b(x), F.linear(x, m.weight)], dim=1)[:, 2:6] + m.plain_tensor
    chosen = torch.where(m.a(x) > 0, joined, other=m.b(x)) * torch.arange(4)
    return torch.stack([chosen[m.b(x)[:, 0].argsort()].sum(), m.a(x).mean(), joined.type_as(x).max()])


def writes_by_functions(m, x):
    y, z = m.a(x) * 1, m.b(x)
    y += z
    y[0] = z[1]
    y[z > 0.5] = 0
    total = torch.zeros(3, 4)
    torch.add(y.detach(), z.detach(), out=total)
    return y + total


def a_module_writes_to_its_input(m, x):
    y = m.a(x)
    m.relu(y[:, :2])
    return m.b(y)


def a_module_reshapes_its_input(m, x):
    y = m.a(x)
    m.unsqueeze(y)
    return y


def a_module_returns_its_input(m, x):
    y = m.a(x)
    alias = m.same(y)
    alias.mul_(2)
    y += 1
    return y * alias


def a_module_writes_to_a_list(m, x):
    features = [m.a(x)]
    m.collect(features)
    return features[0] + features[1]


def writes_that_no_name_shows(m, x):
    normed = F.batch_norm(m.a(x), m.norm.running_mean, m.norm.running_var, m.b.bias, training=True)
    return normed * F.embedding(m.b(x).argmax(1) % 3, m.table.weight, max_norm=0.5)


def custom_function(m, x):
    return Product.apply(m.a(x), 2.0, x, m.b(x))


def checkpointed(m, x):
    y = checkpoint(lambda x: (m.a(x) + m.b(x)).tanh() * x, x, use_reentrant=False)
    return checkpoint(lambda x: (m.a(x) * m.b(x)).tanh() + x, y, use_reentrant=True)


def gradient_penalty(m, x):
    y = m.a(x)
    (slope,) = torch.autograd.grad((m.b(y).tanh() + y).sum(), y, create_graph=True)
    return slope.square()


def attention(m, x):
    y = m.a(x)
    return m.attention(y, y, y, attn_mask=torch.ones(3, 3).triu(1).bool())[0]


def packed_rnn(m, x):
    lengths = torch.tensor([3, 2]).to(x.device)
    packed = pack_padded_sequence(m.a(x)[:, None].expand(3, 2, 4), lengths)
    return pad_packed_sequence(m.rnn(packed, m.b(x)[None, :2])[0])[0]


CASES = [
    *(functional_code, writes_by_functions, a_module_writes_to_its_input, a_module_reshapes_its_input),
    *(a_module_returns_its_input, a_module_writes_to_a_list, writes_that_no_name_shows, custom_function),
    *(checkpointed, gradient_penalty, attention, packed_rnn),
]


def step(code, mapping=None, prepare=None):
    torch.manual_seed(0)
    model, x = Parts(code), torch.randn(3, 4)
    if prepare:
        prepare(model)
    placed = PlacedModel(model)
    assignment = assign(model, {name: torch.device(at) for name, at in (mapping or {}).items()}, x.device)
    try:
        placed.apply(assignment)
        output = model(x.to(assignment.root_device).requires_grad_())
        output.square().sum().backward()
    finally:
        placed.release()
    return output.detach().cpu(), model.state_dict(), [weight.grad for weight in model.parameters()]


@pytest.mark.parametrize("code", CASES)
def test_matches_one_device(devices, code):
    if code is packed_rnn and "simdev" in sys.modules:
        pytest.skip("these devices cannot pack a sequence")
    expected = step(code)
    apart = {"": devices[0], "a": devices[1], "b": devices[2]}
    for mapping in (apart, *(scatter(Parts(code), [*devices, "cpu"], seed) for seed in range(6))):
        torch.testing.assert_close(step(code, mapping), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("convert", [torch.jit.script, lambda module: torch.compile(module, backend="eager")])
def test_a_scripted_or_compiled_module_is_one_layer(devices, convert):
    def prepare(model):
        model.a = convert(model.a)

    # Neither kind can run a wrapper subclass, so that module stays on the CPU.
    found = step(custom_function, {"": devices[0], "a": "cpu"}, prepare)[0]
    torch.testing.assert_close(found, step(custom_function)[0])


def test_a_live_model_moves_with_its_gradients_and_optimizer_state(devices):
    results = []
    for homes in (["cpu"] * 4, [devices[0], devices[1], "cpu", devices[1]]):
        torch.manual_seed(0)
        model, x = Parts(lambda m, x: m.b(m.a(x))), torch.randn(3, 4)
        optimizer, placed = torch.optim.SGD(model.parameters(), 0.1, 0.9), PlacedModel(model)
        for home in homes:
            model(x).sum().backward()
            placed.apply(assign(model, {"b": torch.device(home)}, x.device), [optimizer])
            optimizer.step()
            assert str(optimizer.state[model.b.bias]["momentum_buffer"].device) == home
        placed.release([optimizer])
        results.append(model.state_dict())
    torch.testing.assert_close(results[1], results[0])
