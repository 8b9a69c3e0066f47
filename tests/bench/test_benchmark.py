import copy
import pickle
import random

import pytest
import torch
from torch import nn

import perfkit
from perfkit.bench.workload import rank_shares
from tests.bench.support import QUICK, Costly
from tests.core.test_oom import OTHER_ERRORS, OUT_OF_MEMORY
from tests.support.ranks import on_ranks


def quick(module, *inputs, **options):
    return perfkit.benchmark(module, *inputs, **QUICK | options)


def test_forward_and_backward_apart_after_the_warm_up(clock):
    costs = iter([900, 500, 1, 2, 3, 4, 10, 77])  # The last step is for memory.
    result = quick(Costly(lambda: next(costs), 5), torch.ones(2), warmup=2, runs=5)
    assert isinstance(result, perfkit.BenchmarkResult) and (result.runs, result.repeats) == (5, 1)
    forward = result.forward
    figures = forward.min_ms, forward.mean_ms, forward.median_ms, forward.std_ms, forward.iqr_ms
    assert figures == pytest.approx((1, 4, 3, 12.5**0.5, 2))
    assert result.backward.runs_ms == pytest.approx([5] * 5)
    assert result.wall.runs_ms == pytest.approx([6, 7, 8, 9, 15])
    assert "backward" in str(result) and "8.0000" in str(result)


def test_a_short_step_is_repeated_and_reported_singly(clock):
    result = perfkit.benchmark(Costly(0.3, 0.6), torch.ones(2), runs=2)
    assert result.repeats == 12
    assert [part.median_ms for part in (result.wall, result.forward, result.backward)] == pytest.approx(
        [0.9, 0.3, 0.6]
    )


def test_forward_only_runs_no_autograd(clock):
    result = quick(Costly(), torch.ones(2), forward_only=True, repeats=4)
    assert result.backward is None and result.wall.median_ms == result.forward.median_ms == pytest.approx(2)


def test_the_peak_is_weights_inputs_gradients_and_activations():
    layer, data = nn.Linear(256, 1024, bias=False), torch.randn(1000, 256)
    batch, weight, output = data[:8], layer.weight.nbytes, 8 * 1024 * 4
    alone = quick(layer, batch, forward_only=True)
    assert (alone.peak_bytes, alone.activation_bytes) == (weight + batch.nbytes + output, output)
    trained = quick(layer, batch, repeats=3)
    assert 0 <= trained.peak_bytes - (2 * weight + batch.nbytes) <= 2 * output


def test_memory_is_unknown_beside_the_users_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        result = quick(nn.Linear(2, 2), torch.ones(2))
    assert result.peak_bytes is None and "unknown" in str(result) and result.wall.min_ms > 0


def test_the_module_inputs_and_random_state_stay_as_they_were():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    model[1].weight.grad = gradient = torch.ones(4, 4)
    batch = torch.randn(8, 4)
    before = copy.deepcopy((model.state_dict(), batch, torch.get_rng_state()))
    python_state = random.getstate()
    quick(model, batch)
    torch.testing.assert_close((model.state_dict(), batch, torch.get_rng_state()), before, rtol=0, atol=0)
    assert model[1].weight.grad is gradient and gradient.eq(1).all() and model[1].bias.grad is None
    assert random.getstate() == python_state
    pickle.dumps(model)


def test_no_gradient_reaches_what_made_the_inputs():
    earlier = nn.Linear(4, 4)
    quick(nn.Linear(4, 4), earlier(torch.ones(2, 4)))
    assert earlier.weight.grad is None


def test_the_seed_fixes_what_is_drawn():
    def drawn(seed):
        seen = []
        quick(nn.Dropout(), torch.ones(64), seed=seed, loss_fn=lambda y: seen.append(y.tolist()) or y.sum())
        return seen

    assert drawn(1) == drawn(1) != drawn(2)


class Heads(nn.Module):
    def __init__(self, pack, width=2):
        super().__init__()
        self.first, self.second, self.pack = nn.Linear(width, 2), nn.Linear(width, 2), pack

    def forward(self, x, *, scale):
        return self.pack(self.first(x) * scale, self.second(x))


@pytest.mark.parametrize(
    ("pack", "reached"),
    [
        (lambda a, b: (None, a, [b, b.argmax()]), {"first", "second"}),
        (lambda a, b: {"loss": a.mean(), "logits": b}, {"first"}),
        (torch.complex, {"first", "second"}),
    ],
)
@pytest.mark.parametrize("ambient", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_backward_starts_from_the_loss_or_else_from_every_output(pack, reached, ambient):
    model, seen = Heads(pack), set()
    for name, child in model.named_children():
        child.weight.register_hook(lambda _, name=name: seen.add(name))
    with ambient():
        quick(model, torch.ones(3, 2), kwargs={"scale": 2})
    assert seen == reached


def test_a_tensor_given_twice_stays_one():
    attention, x, same = nn.MultiheadAttention(4, 2), torch.ones(3, 2, 4), set()
    attention.register_forward_pre_hook(lambda _, inputs: same.add(inputs[0] is inputs[1]))
    quick(attention, x, x, x)
    assert same == {True}


def test_a_result_is_saved_as_json():
    result = quick(nn.GELU(), torch.ones(2, 3))
    result.save("result.json")
    assert perfkit.BenchmarkResult.load("result.json") == result and result.input_shapes == [[[2, 3]]]


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (nn.Linear(4, 4), {"runs": 0}, "runs: .*greater than or equal to 1"),
        (nn.Linear(4, 4), {"repeats": 1.5}, "repeats"),
        (nn.Linear(4, 4), {"ranks": 3}, "2 samples .* too few for 3 ranks"),
        (nn.Linear(5, 4), {}, "Linear could not be benchmarked .*shapes cannot be multiplied"),
        (nn.Linear(4, 4), {"loss_fn": lambda _: torch.empty(2**60, dtype=torch.uint8)}, "smaller batch"),
        (Heads(lambda a, b: a.argmax(), 4), {"kwargs": {"scale": 1}}, "only with forward_only"),
        (nn.LazyLinear(4), {}, "lazy"),
        (torch.relu, {}, "Give a torch.nn.Module"),
    ],
)
def test_bad_input_is_refused(module, options, message):
    with pytest.raises(perfkit.PerfkitError, match=message):
        quick(module, torch.ones(2, 4), **options)
    assert not torch._C._autograd._profiler_enabled()


def test_rank_zero_takes_the_remainder():
    assert [rank_shares(size, 4) for size in (4, 8, 11)] == [[1] * 4, [2] * 4, [5, 2, 2, 2]]


@pytest.mark.slow
def test_ranks_are_started_for_a_local_class(warm_start):
    warm_start("torch")

    class Masked(nn.Linear):
        def forward(self, x, mask):
            assert torch.distributed.get_world_size() == 2
            return super().forward(x) * mask

    result = quick(Masked(4, 3), torch.ones(6, 5, 4), torch.ones(3), ranks=2, batch_dim=1, repeats=None)
    assert result.input_shapes == [[[6, 3, 4], [3]], [[6, 2, 4], [3]]] and result.backward.min_ms > 0
    assert not torch.distributed.is_initialized()


def _under_torchrun():
    torch.distributed.init_process_group("gloo")
    layer, averaged = nn.Linear(1, 1, bias=False), set()
    plain = layer.zero_grad

    def zero_grad(set_to_none):
        if layer.weight.grad is not None:
            averaged.add(layer.weight.grad.item())
        plain()

    layer.zero_grad = zero_grad
    result = quick(layer, torch.arange(5.0)[:, None], ranks=2)
    with pytest.raises(perfkit.PerfkitError, match="process group has 2"):
        quick(layer, torch.ones(5, 1), ranks=3)
    layer(torch.tensor([torch.distributed.get_rank() + 1.0])).backward()
    return result, averaged, layer.weight.grad.item()


@pytest.mark.slow
def test_the_ranks_of_a_running_group_average_their_gradients():
    (result, averaged, after), (other_result, _, other_after) = on_ranks(2, _under_torchrun)
    assert result == other_result and result.input_shapes == [[[3, 1]], [[2, 1]]]
    assert averaged == {((0 + 1 + 2) + (3 + 4)) / 2}
    assert (after, other_after) == (1, 2)  # Nothing of DDP is left on the layer.


@pytest.mark.cuda
def test_cuda_time_and_memory_are_the_layers_own():
    bystander = torch.empty(2**28, dtype=torch.uint8, device="cuda")
    layer = nn.Linear(1024, 1024, device="cuda")
    layer.register_forward_hook(lambda *_: torch.cuda._sleep(50_000_000))
    result = quick(layer, torch.ones(8, 1024, device="cuda"), repeats=2)
    assert result.wall.min_ms > 10 and result.forward.min_ms > 10 > result.backward.median_ms
    assert 2 * layer.weight.nbytes <= result.peak_bytes < bystander.nbytes


@pytest.mark.parametrize("error", OUT_OF_MEMORY + OTHER_ERRORS, ids=repr)
def test_a_smaller_batch_is_advised_only_when_memory_ran_out(error):
    def fail():
        raise error

    advice = "Try a smaller batch" if error in OUT_OF_MEMORY else "Check the module"
    with pytest.raises(perfkit.PerfkitError, match=advice):
        quick(Costly(fail), torch.ones(2))
