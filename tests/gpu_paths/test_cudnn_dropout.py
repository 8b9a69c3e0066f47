"""cuDNN seeds its RNN dropout anew after each `set_state` or `manual_seed` on the device's generator."""

import pytest
import torch
from torch import nn

from perfkit import ActivationCheckpointing
from perfkit.core import rng
from tests.support.budgets import WIDTH, Task, assert_same_training, rows, stack, unmeasured


class CudaLike:
    """A generator as CUDA's are built: the state can be shared, and the flag that cuDNN reads is not."""

    device = torch.device("cuda", 0)

    def __init__(self, state):
        self.state, self.cudnn_reseeds, self.get_state = state, False, state.get_state

    def set_state(self, state):
        self.state.set_state(state)
        self.cudnn_reseeds = True

    def manual_seed(self, seed):
        self.set_state(torch.Generator().manual_seed(seed).get_state())

    def graphsafe_get_state(self):
        return CudaLike(self.state)

    def draw(self):
        return torch.rand((), generator=self.state).item()


@pytest.fixture
def generator(monkeypatch):
    generator = CudaLike(torch.Generator().manual_seed(1))
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    return generator


def test_a_replay_draws_the_same_and_cudnn_notices_nothing(generator):
    saved, first = rng.RandomState(None, generator.device), generator.draw()
    present = generator.get_state()
    with saved.restored():
        assert generator.draw() == first
    assert torch.equal(generator.get_state(), present) and not generator.cudnn_reseeds


def test_nor_does_it_notice_a_pipeline_stages_own_seed(generator):
    states, draws = rng.Randomness(generator.device), []
    for _ in range(2):
        with states.forked():
            states.seed_torch(5)
            draws.append(generator.draw())
    assert draws[0] == draws[1] != generator.draw() and not generator.cudnn_reseeds


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.blocks = nn.LSTM(WIDTH, WIDTH, 2, dropout=0.5), stack(depth=24)

    def forward(self, x):
        return self.blocks(self.lstm(x.view(8, -1, WIDTH))[0].flatten(0, 1) + torch.randn_like(x))


def test_a_dry_run_draws_no_mask_that_it_cannot_put_back(monkeypatch):
    monkeypatch.setattr(rng, "_is_on_cuda", lambda rnn: True)
    rates = []

    def make():
        model = Recurrent()
        model.lstm.register_forward_pre_hook(lambda lstm, _: rates.append(lstm.dropout))
        return Task(model)

    planned = unmeasured(make, rows(2, 256), ActivationCheckpointing(0.7, verify=True))
    assert rates[-2:] == [0.5, 0.5] and set(rates[:-2]) == {0}
    assert_same_training(planned, unmeasured(make, rows(2, 256)))


@pytest.mark.cuda
@pytest.mark.parametrize("verify", [False, True])
def test_an_lstm_with_dropout_and_noise_stays_bit_identical(verify):
    options = {"accelerator": "cuda", "devices": 1, "deterministic": True}
    plain = unmeasured(lambda: Task(Recurrent()), rows(5), **options)
    planned = unmeasured(
        lambda: Task(Recurrent()), rows(5), ActivationCheckpointing(0.7, verify=verify), **options
    )
    assert_same_training(planned, plain)
    assert planned.callback.plan.recompute
