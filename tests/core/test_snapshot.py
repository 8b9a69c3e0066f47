"""What a snapshot copies, and what it puts back."""

import ctypes

import pytest
import torch
from torch import nn

from perfkit.core.snapshot import preserve_state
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
