"""Code that reaches a tensor's memory without the dispatcher, from any step on."""

import ctypes
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from perfkit import ActivationCheckpointing
from perfkit._torch import dispatch
from tests.support.budgets import WIDTH, Task, assert_same_training, rows, train, unmeasured


def through_numpy(hidden):
    view = hidden.detach().numpy()
    np.clip(view, -0.05, 0.05, out=view)
    return hidden.sin()


def through_array(hidden):
    np.asarray(hidden.detach())[::2] = 0
    return hidden.sin()


def through_dlpack(hidden):
    torch.from_dlpack(hidden.detach()).numpy()[::2] = 0
    return hidden.sin()


def through_its_address(hidden):
    ctypes.memset(hidden.data_ptr(), 0, 4096)
    return hidden.sin()


def through_its_storage(hidden):
    ctypes.memset(hidden.untyped_storage().data_ptr(), 0, 4096)
    return hidden.sin()


def long_after_the_view_is_taken(hidden):
    view, result = hidden.detach().numpy(), hidden * 2
    view[:] = 1
    return result.sin()


def after_autograd_saved_it(hidden):
    result = hidden.sin()
    hidden.detach().numpy()[::2] = 0
    return result


def new_data_for_an_input(hidden):
    result = nn.functional.silu(hidden)
    hidden.data = hidden.data.sign()
    return result + hidden.cos()


def new_data_for_an_output(hidden):
    result = hidden.tanh()
    result.data = result.data.sign()
    return result.sin()


def new_data_for_a_mask(hidden):
    mask = (hidden.detach() > 0).float()
    result = hidden * mask
    mask.data = torch.ones_like(mask)
    return result.sin()


EDITS = [
    *(through_numpy, through_array, through_dlpack, through_its_address, through_its_storage),
    *(long_after_the_view_is_taken, after_autograd_saved_it),
    *(new_data_for_an_input, new_data_for_an_output, new_data_for_a_mask),
]


class Edited(Task):
    def __init__(self, edit, first_step):
        super().__init__(nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(8)))
        self.edit, self.first_step = edit, first_step

    def training_step(self, x, batch_idx):
        for at, layer in enumerate(self.model):
            hidden = layer(x)
            x = (
                x
                + (self.edit(hidden) if batch_idx >= self.first_step and at % 3 == 1 else hidden.sin()).tanh()
            )
        return x.square().mean()


@pytest.mark.parametrize("first_step", [0, 3])
@pytest.mark.parametrize("edit", EDITS)
def test_training_stays_bit_identical(edit, first_step):
    batches, make = rows(5, 256), lambda: Edited(edit, first_step)
    plain, planned = train(make, batches), train(make, batches, ActivationCheckpointing("min"))
    assert_same_training(planned, plain)
    assert planned.activations[-1] < 0.85 * plain.activations[-1]
    assert not {"data", "numpy", "data_ptr"} & vars(torch.Tensor).keys()


def test_a_backward_hook_may_begin_to_edit_a_weight_through_data():
    class Shrinking(Task):
        def training_step(self, x, batch_idx):
            loss = super().training_step(x, batch_idx)
            if batch_idx >= 3:
                loss.register_hook(
                    lambda _: [layer[0].weight.data.mul_(0.5) for layer in self.model] and None
                )
            return loss

    planned = unmeasured(Shrinking, rows(5), ActivationCheckpointing("min"))
    assert_same_training(planned, unmeasured(Shrinking, rows(5)))
    assert any(key.endswith("addmm#0") for key in planned.callback.plan.recompute)


@pytest.mark.parametrize("height", [1, 1024])
def test_an_array_from_before_the_step_may_begin_to_be_edited(height):
    class Shifted(Edited):
        def __init__(self):
            super().__init__(self.shift, 0)
            self.array, self.batch_idx = np.ones((height, WIDTH), "float32"), 0
            self.shifts = torch.from_numpy(self.array)

        def on_train_batch_start(self, batch, batch_idx):
            self.batch_idx = batch_idx

        def shift(self, hidden):
            return (hidden + self.shifts).sin()

        def on_before_backward(self, loss):
            self.array += self.batch_idx >= 3

    plain, planned = (
        train(Shifted, rows(5)),
        train(Shifted, rows(5), ActivationCheckpointing("min")),
    )
    assert_same_training(planned, plain)
    assert planned.activations[-1] < 0.85 * plain.activations[-1]


def test_an_op_that_a_mode_changes_may_begin_late():
    constant = torch.randn(1, WIDTH, 3)

    def broadcast(hidden):
        return hidden.sin() + (hidden.view(-1, 2, WIDTH) @ constant).view(-1, 3).sum(1, keepdim=True)

    batches, make = rows(5, 256), lambda: Edited(broadcast, 3)
    assert_same_training(unmeasured(make, batches, ActivationCheckpointing("min")), unmeasured(make, batches))


def test_kernels_are_not_registered_anew_for_each_step():
    """torch leaks memory with each registration."""

    def registrations(steps):
        with mock.patch.object(dispatch, "aten_overrides", wraps=dispatch.aten_overrides) as made:
            assert unmeasured(Task, rows(steps), ActivationCheckpointing("min")).callback.plan.recompute
        return made.call_count

    assert registrations(6) == registrations(3) > 0
