"""Modules in which a plan drops nothing run with no dispatch mode, and may still do anything."""

import copy
import random

import pytest
import torch
from torch import nn

from perfkit.recompute.checked import CheckedTape, ReplayChecks
from perfkit.recompute.tape import ModulePaths, Tape
from perfkit.recompute.unwatched import FEWEST_OPS
from tests.recompute.support import assert_same, first_step_tape, leaf, outcome, recording, replays_counted
from tests.recompute.test_safety import LARGE, STEPS, unseen_doubling


class Runs(nn.Module):
    """Calls a function among enough ops to be worth leaving unwatched, and notes how many modes are on."""

    def __init__(self):
        super().__init__()
        self.modes = []

    def forward(self, function, *args):
        self.modes.append(torch._C._len_torch_dispatch_stack())
        for _ in range(2 * FEWEST_OPS):
            torch.zeros(1)
        return function(*args)


def planned(model, program, choose=lambda output: True):
    """Returns a tape that drops what `choose` picks, outside the model's first module."""
    checks, paths = ReplayChecks(), ModulePaths(model)
    outcome(program, first_step_tape(checks, model))
    wanted = {output: True for output in sorted(checks.exact) if output[0][0] != "0" and choose(output)}
    outcome(program, CheckedTape(paths, checks, wanted))
    model[0].modes.clear()
    return Tape(paths, checks.decisions(wanted))


LATE_EDITS = {
    "nothing": lambda t: None,
    "in place": lambda t: t.mul_(2),
    "without a graph": torch.no_grad()(lambda t: t[1:].mul_(2)),
    "through data": lambda t: t.data.mul_(2),
    "by an unknown kernel": unseen_doubling,
    "through numpy": lambda t: t.detach().numpy().fill(1),
    "its shape": lambda t: t.unsqueeze_(0).squeeze_(0),
    "and a backward pass": lambda t: unseen_doubling(t) or torch.autograd.grad(t.sin().sum(), t),
}


@pytest.mark.parametrize("target", ["kept", "dropped"])
@pytest.mark.parametrize("name", LATE_EDITS)
def test_an_unwatched_module_may_begin_to_write_what_a_recipe_reads(name, target):
    model, edit, held = nn.Sequential(Runs()), LATE_EDITS["nothing"], []

    def program():
        x = leaf(LARGE)
        kept = x.cumsum(0)
        dropped = kept + 1
        held[:] = [dropped]
        loss = (dropped + 2).sin().sum()
        result = model[0](lambda t: (edit(t), t.cos())[1], kept if target == "kept" else dropped)
        return loss + result.sum() + (kept + dropped).sin().sum(), [x]

    tape, edit = planned(model, program), LATE_EDITS[name]
    with replays_counted() as replayed:
        ours = outcome(program, tape)
    assert model[0].modes == [0] and ("add", 1) in replayed
    assert_same(ours, outcome(program))


def test_autograd_reads_an_unwatched_write_to_what_it_saved_and_still_refuses_a_counted_one():
    model, edit = nn.Sequential(Runs()), LATE_EDITS["nothing"]

    def program():
        x = leaf(50)
        loss = (dropped := x * 2).sin().sum()
        model[0](edit, dropped)
        return loss, [x]

    first, second = planned(model, program), planned(model, program)
    edit = unseen_doubling
    assert_same(outcome(program, first), outcome(program))
    edit = LATE_EDITS["in place"]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outcome(program, second)
    assert model[0].modes == [0, 0, 0]


def test_a_weight_stays_at_its_address_and_is_replayed_as_it_was_when_the_optimizer_steps_early():
    model, weight = nn.Sequential(Runs()), nn.Parameter(torch.randn(200, 200))

    def program():
        x = leaf(4, 200)
        waves = (x @ weight).sin()
        nodes.append(waves.grad_fn)
        return model[0](torch.sum, waves), [x]

    nodes = []
    tape, address = planned(model, program), torch._C._data_address(weight)
    with recording(tape):
        _, (x,) = program()
    expected = x @ weight
    tape.before_optimizer([weight])
    weight.data.zero_()
    with replays_counted() as replayed:
        assert torch.equal(nodes[-1]._saved_self, expected) and replayed == [("mm", 0)]
    assert model[0].modes == [0] and torch._C._data_address(weight) == address


def test_new_layers_in_an_unwatched_module_are_reported():
    model, layers = nn.Sequential(Runs()), 1

    def stack(x):
        for _ in range(layers):
            x = x.sin()
        return x

    def program():
        x = leaf(50)
        return model[0](stack, x * 2).sum(), [x]

    same, grown = planned(model, program), planned(model, program)
    outcome(program, same)
    layers = 3
    outcome(program, grown)
    assert (same.unknown_bytes, grown.unknown_bytes) == (0, 2 * 50 * 4)
    assert grown.saved_elements - same.saved_elements == 2 * 50 and model[0].modes == [0, 0]


@pytest.mark.parametrize("in_backward", [False, True])
def test_every_module_is_watched_if_a_kernel_would_copy_what_a_recipe_reads(in_backward):
    model = nn.Sequential(Runs())

    def program():
        x = leaf(50)
        kept = x.cumsum(0)
        waves, asks_to_write = (kept + 1).sin(), lambda *_: torch._C.TensorBase.data_ptr(kept) and None
        result = model[0](torch.cos, kept)
        result.grad_fn.register_hook(asks_to_write) if in_backward else asks_to_write()
        return (waves + result).sum(), [x]

    outcome(program, planned(model, program))
    assert model[0].modes == [1]


def test_a_module_is_watched_if_it_calls_one_that_drops():
    model = nn.Sequential(Runs(), nn.Softplus())

    def program():
        x = leaf(50)
        return model[0](model[1], x).sin().sum(), [x]

    tape = planned(model, program)
    with replays_counted() as replayed:
        outcome(program, tape)
    assert model[0].modes == [1] and replayed == [("softplus", 0)]


def test_an_unwatched_module_may_raise_be_copied_and_be_transformed():
    model = nn.Sequential(Runs())

    def program():
        x = leaf(50)
        return model[0](torch.sin, x.cumsum(0) * 2).sum(), [x]

    with recording(planned(model, program)):
        loss, _ = program()
        with pytest.raises(ZeroDivisionError):
            model[0](lambda: 1 / 0)
        assert torch._C._len_torch_dispatch_stack() == 1
        later = (leaf(50).cumsum(0) * 2).sin()
        assert torch.func.grad(lambda x: model[0](torch.sin, x))(torch.zeros(())) == 1
        copy.deepcopy(model)[0](list)
        (loss + later.sum()).backward()
    assert model[0].modes == [0, 0, 1] and vars(model[0]).keys() == vars(Runs()).keys()


@pytest.mark.slow
def test_random_programs_whose_unwatched_steps_change_after_the_checks():
    ran = unwatched = 0
    for seed in range(80):
        model, late = nn.Sequential(Runs()), False

        def program(seed=seed, model=model):
            dice, leaves = random.Random(seed), [leaf(8, 8), leaf(8, 8)]
            live = [tensor * 1 for tensor in leaves]
            for _ in range(12):
                step, other, operands = *dice.choices(STEPS, k=2), (live[-1], dice.choice(live))
                is_unwatched = dice.random() < 0.4
                result = model[0](other if late else step, *operands) if is_unwatched else step(*operands)  # noqa: B023
                live = [*live[-3:], result]
            return sum(tensor.mean() for tensor in live), leaves

        try:
            dice = random.Random(seed)
            outcome(program)
            late = True
            plain = outcome(program)
        except RuntimeError:  # It writes where torch forbids that.
            continue
        late = False
        tape = planned(model, program, lambda output, dice=dice: dice.random() < 0.7)
        late = True
        assert_same(outcome(program, tape), plain)
        ran, unwatched = ran + 1, unwatched + model[0].modes.count(0)
    assert ran > 20 and unwatched > 2 * ran
