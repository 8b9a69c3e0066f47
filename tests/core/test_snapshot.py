"""What a snapshot copies, and what it puts back."""

import ctypes
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn

from perfkit.core.snapshot import preserve_state
from perfkit.core.storages import lazy_copy_of
from perfkit.measure.memory import MemoryMeter

WRITES = {
    "in place": lambda weight: weight.detach().mul_(2),
    "through data": lambda weight: weight.data.clamp_(0, 0),
    "through numpy": lambda weight: weight.detach().numpy().fill(1),
    "through its address": lambda weight: ctypes.memset(weight.data_ptr(), 0, 64),
    "by a kernel": lambda weight: nn.functional.embedding(torch.arange(4), weight, max_norm=0.01),
}


def peak_of_a_dry_run(model, write):
    meter = MemoryMeter(nn.Identity())
    assert meter.start()
    with preserve_state(model), torch.no_grad():
        model(torch.ones(1, 256))
        write(model[0].weight)
    return meter.stop().peak_bytes["cpu"]


@pytest.mark.parametrize("way", WRITES)
def test_only_a_weight_that_is_written_is_copied(way):
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8)))
    before, one = {name: value.clone() for name, value in model.state_dict().items()}, model[0].weight.nbytes
    addresses = [weight.data_ptr() for weight in model.parameters()]
    assert peak_of_a_dry_run(model, lambda weight: None) < 0.1 * one
    assert [weight.data_ptr() for weight in model.parameters()] == addresses
    assert one <= peak_of_a_dry_run(model, WRITES[way]) < 1.5 * one
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_an_array_over_a_weight_stays_live():
    model = nn.Linear(4, 4)
    array, before = model.weight.detach().numpy(), model.weight.detach().clone()
    with preserve_state(model):
        array.fill(0)
    assert torch.equal(model.weight, before) and array.ctypes.data == model.weight.data_ptr()


def test_what_a_generator_writes_as_it_makes_an_item_happens_in_the_real_step():
    model = nn.Linear(1, 1)
    model.passes, model.served = 0, []
    model.register_buffer("count", torch.zeros(()))

    def items():
        while True:
            model.passes += 1
            model.count += 2
            model.served.append(model.passes)
            yield model.passes

    model.items = items()
    for _ in range(2):
        with preserve_state(model):
            assert next(model.items) == 1
        assert (model.passes, model.served, model.count) == (0, [], 0)
    assert [next(model.items) for _ in range(2)] == [1, 2]
    assert (model.passes, model.served, model.count) == (2, [1, 2], 4)


def test_a_written_weight_is_put_back_although_recompute_shares_it_afterwards():
    model = nn.Linear(8, 8)
    before = model.weight.detach().clone()
    with preserve_state(model):
        model.weight.detach().zero_()
        lazy_copy_of(model.weight.untyped_storage())  # as before a C++ extension's call
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize("module", ["lightning_callbacks", "logging_utils", "queues", "mlflow_hooks"])
def test_a_users_module_may_begin_with_a_librarys_name(module):
    counter = type("Counter", (), {"__module__": module})()
    counter.steps = 0
    with preserve_state(nn.Identity(), counter):
        counter.steps += 1
    assert counter.steps == 0


def reversed_in_place(array):
    array[:] = array[::-1].copy()
    return array[0]


@pytest.mark.parametrize(
    ("make", "take"),
    [
        (deque, deque.popleft),
        (set, lambda items: items.remove(least := min(items)) or least),
        (dict.fromkeys, lambda items: items.popitem()[0]),
        (np.array, reversed_in_place),
    ],
)
def test_what_an_iterator_did_to_its_container_is_done_again(make, take):
    def with_an_iterator():
        model = nn.Identity()
        model.items = make(range(5))
        model.stream = (take(model.items) for _ in range(4))
        return model

    plain, model = with_an_iterator(), with_an_iterator()
    with preserve_state(model):
        next(model.stream)
    assert list(model.stream) == list(plain.stream)
    assert list(model.items) == list(plain.items)
