"""Runs a function plainly, then under a checked tape and a plain tape, without Lightning or a planner."""

import math
from contextlib import contextmanager

import torch
from torch import nn

from perfkit.recompute import values
from perfkit.recompute.checked import CheckedTape, ReplayChecks
from perfkit.recompute.first_step import FirstStepPolicy
from perfkit.recompute.recording import TapeRecorder
from perfkit.recompute.tape import ModulePaths, Tape

NO_MODULES = nn.Module()


@contextmanager
def recording(tape):
    active = TapeRecorder(tape)
    active.start()
    try:
        yield active
    finally:
        active.stop()


def first_step_tape(checks=None, model=NO_MODULES):
    return CheckedTape(ModulePaths(model), checks or ReplayChecks(), FirstStepPolicy(math.inf))


@contextmanager
def replays_counted():
    """The (op name, occurrence) of each replay."""
    replayed, replay = [], values._replay

    def counting(value, uses):
        replayed.append(value.name[0][1:])
        replay(value, uses)

    values._replay = counting
    try:
        yield replayed
    finally:
        values._replay = replay


def outcome(program, tape=None, between=lambda: None):
    """`program()` gives a loss and the tensors to compare. They come back with their gradients."""
    torch.manual_seed(0)
    if tape is None:
        loss, tensors = program()
        between()
        loss.backward()
    else:
        with recording(tape) as active:
            loss, tensors = program()
            with active.switched(on=False):
                between()
            loss.backward()
    gradients = [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    return [loss.detach(), torch.get_rng_state(), *(tensor.detach() for tensor in tensors), *gradients]


def assert_same(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


def assert_exact(program, choose=lambda outputs: dict.fromkeys(outputs, True), **options):
    """With everything dropped, or what `choose` picks. Gives the checks, and the plain tape's replays."""
    plain, checks, paths = outcome(program, **options), ReplayChecks(), ModulePaths(NO_MODULES)
    assert_same(outcome(program, first_step_tape(checks), **options), plain)
    wanted = choose(sorted(checks.exact))
    assert_same(outcome(program, CheckedTape(paths, checks, wanted), **options), plain)
    offloading = checks.decisions(wanted, offloaded=set(list(wanted)[::2]))
    assert_same(outcome(program, Tape(paths, offloading), **options), plain)
    with replays_counted() as replayed:
        assert_same(outcome(program, Tape(paths, checks.decisions(wanted)), **options), plain)
    return checks, [name for name, _ in replayed]


def leaf(*shape, device="cpu", dtype=None):
    return torch.randn(shape, device=device, dtype=dtype).requires_grad_()
