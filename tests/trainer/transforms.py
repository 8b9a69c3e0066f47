"""Each `torch.func` transform, at each place in a step where it can stand."""

import functools

import torch
from torch import func, nn

import perfkit
from tests.support.strategies import Net, assert_has, fit, trainer_for


def _stacked(f, x):
    twins = [nn.Linear(8, 8, dtype=x.dtype, device=x.device).requires_grad_(False) for _ in range(2)]
    for twin in twins:
        nn.init.constant_(twin.weight, 0.1), nn.init.zeros_(twin.bias)
    state, _ = func.stack_module_state(twins)
    return func.vmap(lambda own: func.functional_call(twins[0], own, f(x)))(state)


def _called_with_other_weights(f, x):
    if not isinstance(f, nn.Module):
        return func.functional_call(nn.Tanh(), {}, f(x))
    return func.functional_call(f, {name: weight * 2 for name, weight in f.named_parameters()}, x)


def _total(f):
    return lambda x: f(x).sin().sum()


# Of a function from rows to rows, and some rows. Each gives a term for each row, or their like.
TRANSFORMS = {
    "vmap": lambda f, x: func.vmap(f)(x),
    "grad": lambda f, x: func.grad(_total(f))(x),
    "grad_and_value": lambda f, x: func.grad_and_value(_total(f))(x)[0],
    "vjp": lambda f, x: func.vjp(f, x)[1](torch.ones_like(x))[0],
    "jvp": lambda f, x: func.jvp(f, (x,), (torch.ones_like(x),))[1],
    "jacrev": lambda f, x: func.vmap(func.jacrev(f))(x),
    "jacfwd": lambda f, x: func.vmap(func.jacfwd(f))(x),
    "hessian": lambda f, x: func.vmap(func.hessian(_total(f)))(x),
    "linearize": lambda f, x: func.linearize(f, x)[1](torch.ones_like(x)),
    "functionalize": lambda f, x: func.functionalize(f)(x),
    "functional_call": _called_with_other_weights,
    "stack_module_state": _stacked,
}
PLACES = ("in a block", "over a layer", "over a weight", "in the loss")


class Block(nn.Module):
    def __init__(self, layer, transform):
        super().__init__()
        self.layer, self.transform = layer, transform

    def forward(self, x):
        terms = TRANSFORMS[self.transform](self.layer, x)
        terms = terms.transpose(0, 1) if self.transform == "stack_module_state" else terms
        return self.layer(x) + terms.square().flatten(1).mean(1, keepdim=True)


class Transforming(Net):
    def __init__(self, transform, place):
        super().__init__()
        self.transform, self.place = transform, place
        if place == "in a block":
            self.backbone[3] = Block(self.backbone[3], transform)

    def loss(self, x, y):
        if self.place == "in a block":
            return super().loss(x, y)
        hidden, layer = self.backbone[:3](x), self.backbone[3]
        last = self.backbone[3:](hidden)
        f, rows = {
            "over a layer": (layer, hidden),
            "over a weight": (
                lambda rows: (rows @ self.backbone[0].weight).tanh() @ self.backbone[0].weight.T,
                last,
            ),
            "in the loss": (lambda rows: rows.tanh(), last),
        }[self.place]
        return (self.head(last) - y).square().mean() + TRANSFORMS[self.transform](f, rows).square().mean()


def outcome(transform, place, strategy=None):
    """The trained weights, or a refusal that left them as they were."""
    model = Transforming(transform, place)
    try:
        fit(trainer_for(strategy, max_steps=2, limit_val_batches=0), model)
    except perfkit.PerfkitError as error:
        assert_has(model.state_dict(), dict(Transforming(transform, place).named_parameters()))
        return str(error), None
    return model.state_dict(), model.held


_plain = functools.cache(outcome)


def assert_plain(transform, place, *outcomes):
    expected, _ = _plain(transform, place)
    for found, _ in outcomes:
        assert isinstance(found, dict), found
        assert_has(found, expected)
    assert min(held for _, held in outcomes) < 0.9
