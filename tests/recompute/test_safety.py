"""Each way in which a replay could silently give other gradients."""

import ctypes
import gc
import random
import weakref

import pytest
import torch
from torch.nn import functional as F

from perfkit import PerfkitError
from perfkit.recompute import shortcuts
from perfkit.recompute.checked import ReplayChecks
from perfkit.recompute.tape import ModulePaths, Tape
from tests.recompute.support import NO_MODULES, assert_exact, first_step_tape, leaf, outcome, recording

LARGE = 20_000  # elements: more than is copied on reading


def kept_because(checks):
    return {key[1]: reason for (key, _), reason in checks.kept.items()}


def unseen_doubling(tensor):
    """As a kernel would that perfkit does not know of."""
    with torch._C._DisableTorchDispatch():
        tensor.data.mul_(2)


def test_an_unlisted_op_is_kept_and_blocks_nothing_else():
    def program():
        x = leaf(50)
        return x.sin().cumsum(0).cos().sin().sum(), [x]

    assert assert_exact(program)[1] == ["cos"]


def test_complex_sparse_and_nested_tensors_are_kept():
    def program():
        x = leaf(6, 2)
        rotated = torch.view_as_real(torch.view_as_complex(x * 2).conj().exp().resolve_conj())
        mixed = torch.sparse.mm(torch.eye(6).to_sparse(), rotated.sin())
        ragged = torch.nested.as_nested_tensor([mixed[:2], mixed[2:]], layout=torch.jagged).sin().values()
        return ragged.cos().sin().sum(), [x]

    assert "cos" in assert_exact(program)[1]


def through_address(tensor):
    ctypes.memset(tensor.data_ptr(), 0, 16)


def through_storage(tensor):
    ctypes.memset(tensor.untyped_storage().data_ptr(), 0, 16)


def through_numpy(tensor):
    tensor.detach().numpy()[:4] = 0


def through_dlpack(tensor):
    torch.from_dlpack(tensor.detach()).numpy()[:4] = 0


@pytest.mark.parametrize("write", [through_address, through_storage, through_numpy, through_dlpack])
def test_a_storage_whose_address_is_handed_out_is_kept(write):
    def program():
        x = leaf(50)
        y = x * 2
        before = y + 1
        write(y)
        return (before.sin() * (y + 1).cos()).sin().sum(), [x]

    checks, replayed = assert_exact(program)
    assert "address" in kept_because(checks)["mul"] and "sin" in replayed


def test_a_custom_function_may_write_its_input_and_fill_its_output():
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            unseen_doubling(x)
            out = torch.empty_like(x)
            with torch._C._DisableTorchDispatch():
                out.copy_(x)
            return out

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient

    kernel = Kernel.apply

    def program():
        x = leaf(50)
        y = x + 1
        return (kernel(y).sin() * y).sin().sum(), [x]

    checks, replayed = assert_exact(program)
    assert "autograd.Function" in kept_because(checks)["add"] and "mul" in replayed


def test_any_other_unseen_write_is_an_error_that_names_the_op():
    layer = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Softplus())

    def program():
        x = leaf(50)
        y = layer(x)
        unseen_doubling(y)
        return y.sin().sum(), [x]

    with pytest.raises(PerfkitError, match="softplus in module '1'"):
        outcome(program, first_step_tape(model=layer))


def test_batch_norm_replays_on_copies_of_its_statistics():
    def program():
        x, mean, variance = leaf(4, 3, 5), torch.zeros(3), torch.ones(3)
        y = F.batch_norm(x.transpose(0, 2), mean, variance, training=True)  # too irregular for the shortcut
        return (y + mean[:, None]).sin().sum(), [x, mean, variance]

    assert "native_batch_norm" in assert_exact(program)[1]


@pytest.mark.parametrize("size", [50, LARGE])
@pytest.mark.parametrize(
    "write",
    [
        lambda t: t.add_(1),
        lambda t: t.data[3:].zero_(),
        lambda t: torch._foreach_mul_([t], 2.0),
        lambda t: torch.add(t, 1, out=t),
        lambda t: t.unsqueeze_(0),
    ],
)
def test_the_outside_may_change_after_it_is_read(size, write):
    outside = torch.empty(size)

    def program():
        outside.resize_(size).copy_(torch.arange(size))
        x = leaf(size)
        loss = (x + outside).sin().sin().sum()
        write(outside)
        return loss, [x]

    assert "sin" in assert_exact(program)[1]


def test_small_outside_state_may_change_unseen():
    outside = torch.ones(50)

    def program():
        outside.fill_(1)
        x = leaf(50)
        return (x + outside).sin().sum(), [x]

    assert assert_exact(program, between=lambda: outside.data.mul_(2))[1] == ["add"]


def test_a_large_tensor_changed_outside_the_mode_is_an_error():
    outside, checks = torch.ones(LARGE), ReplayChecks()

    def program():
        x = leaf(LARGE)
        return (x + outside).sin().sum(), [x]

    outcome(program, first_step_tape(checks))
    tape = Tape(ModulePaths(NO_MODULES), checks.decisions(dict.fromkeys(checks.exact, True)))
    with pytest.raises(PerfkitError, match="changed or freed"):
        outcome(program, tape, between=lambda: outside.add_(1))


@pytest.mark.parametrize("make", [lambda x: x * 2, lambda x: x.cumsum(0)])
@pytest.mark.parametrize(
    "write",
    [lambda t: t.add_(1), lambda t: t.detach()[1:].add_(1), lambda t: torch._foreach_add_([t.detach()], 1)],
)
def test_autograds_in_place_check_still_raises(make, write):
    def program():
        y = make(leaf(50))
        loss = y.sin().sum()
        write(y)
        return loss, []

    for tape in (None, first_step_tape()):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            outcome(program, tape)


def test_autograd_reads_a_write_through_data_as_it_would_plainly():
    def program():
        x = leaf(50)
        y = x * 2
        loss = (y.sin() + (y + 1).sin()).sum()
        y.data.mul_(3)
        return loss, [x]

    assert "add" in assert_exact(program)[1]


def test_replay_ignores_the_autocast_and_default_dtype_of_backward():
    def program():
        x, weight = leaf(8, 8), leaf(8, 8)
        with torch.autocast("cpu", enabled=False):
            full = (x @ weight).sin()
            torch.set_default_dtype(torch.float64)
            wide = torch.rand(8) * full
            torch.set_default_dtype(torch.float32)
        return (wide.float() @ weight).sin().sum(), [x, weight]

    with torch.autocast("cpu", cache_enabled=False):
        assert {"mm", "rand", "_to_copy"} <= set(assert_exact(program)[1])


def test_an_op_under_other_backend_settings_is_kept():
    def program():
        x, weight = leaf(2, 8, 16, 16), leaf(8, 8, 3, 3)
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
            y = F.conv2d(x, weight)
        return y.sin().sum(), [x, weight]

    assert "backend settings" in kept_because(assert_exact(program)[0])["convolution"]


def test_a_shortcut_that_differs_is_given_up_even_if_new_weights_hide_it(monkeypatch):
    exact = shortcuts._apply_statistics
    monkeypatch.setattr(shortcuts, "_apply_statistics", lambda x, weight, *rest: exact(x, None, *rest))

    def program():
        x = leaf(4, 3, 5)
        return F.batch_norm(x, None, None, torch.ones(3), torch.zeros(3), True).sin().sum(), [x]

    checks, replayed = assert_exact(program)
    assert "native_batch_norm" in replayed and not any(checks.exact.values())


def test_an_op_that_the_plan_does_not_know_is_kept():
    checks, repeats = ReplayChecks(), [1]

    def program():
        y = x = leaf(50)
        for _ in range(repeats[0]):
            y = y.sin()
        return y.cos().sum(), [x]

    outcome(program, first_step_tape(checks))
    repeats[0] = 3
    tape = Tape(ModulePaths(NO_MODULES), checks.decisions(dict.fromkeys(checks.exact, True)))
    assert all(map(torch.equal, outcome(program, tape), outcome(program)))
    assert tape.unknown_bytes == 2 * 50 * 4


def test_backward_runs_without_the_mode():
    depths = []
    with recording(first_step_tape()):
        y = leaf(5).sin()
        y.register_hook(lambda gradient: depths.append(torch._C._len_torch_dispatch_stack()))
        y.sum().backward()
        assert torch._C._len_torch_dispatch_stack() == 1
    assert depths == [0]


@pytest.mark.parametrize("runs_backward", [True, False])
def test_reference_counts_alone_free_a_step(runs_backward):
    checks, storages = ReplayChecks(), []

    def program():
        kept = leaf(50).cumsum(0)
        storages.append(weakref.ref(kept.untyped_storage()))
        return (kept.sin().exp() + kept.add(1).relu_()).cumsum(0).tanh().sum(), []

    outcome(program, first_step_tape(checks))
    gc.disable()
    try:
        with recording(Tape(ModulePaths(NO_MODULES), checks.decisions(dict.fromkeys(checks.exact, True)))):
            loss, _ = program()
            if runs_backward:
                loss.backward()
        del loss
        assert storages[-1]() is None
    finally:
        gc.enable()


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b.tanh(),
    lambda a, b: (a @ b).tanh(),
    lambda a, b: a.t(),
    lambda a, b: a[:1].expand(8, 8),
    lambda a, b: torch.cat([a[:, 3:], b[:, :3]], 1),
    lambda a, b: a.reshape(64).flip(0).view(8, 8),
    lambda a, b: (a * 1).relu_(),
    lambda a, b: a.add_(b.detach() * 0.5),
    lambda a, b: a[2:5].mul_(0.5).new_ones(8, 8) * a,
    lambda a, b: a[:4].copy_(b[4:] * 2).sum() * b,
    lambda a, b: a.data.mul_(0.9) + b,
    lambda a, b: F.dropout(a, 0.3),
    lambda a, b: a * torch.randn_like(b),
    lambda a, b: F.layer_norm(a, (8,)),
    lambda a, b: F.batch_norm(a, torch.zeros(8), torch.ones(8), training=True),
    lambda a, b: a.cumsum(0).softmax(1),
    lambda a, b: a.sin(),
]


def random_program(seed):
    def program():
        dice, leaves = random.Random(seed), [leaf(8, 8), leaf(8, 8)]
        live = [tensor * 1 for tensor in leaves]
        loss = live[0].mean()
        for _ in range(25):
            live.append(dice.choice(STEPS)(live[-1], dice.choice(live)))
            if dice.random() < 0.6:
                loss = loss + live.pop(dice.randrange(len(live) - 1)).mean()
        return loss + live[-1].sin().sum(), leaves

    return program


@pytest.mark.slow
def test_random_programs_under_random_plans():
    ran = replays = 0
    for seed in range(150):
        program, dice = random_program(seed), random.Random(seed)
        try:
            outcome(program)
        except RuntimeError:  # It writes where torch forbids that, and must do so under a tape too.
            with pytest.raises(RuntimeError):
                outcome(program, first_step_tape())
            continue
        choose = lambda outputs: {o: dice.random() < 0.5 for o in outputs if dice.random() < 0.8}  # noqa: B023, E731
        ran, replays = ran + 1, replays + len(assert_exact(program, choose)[1])
    assert ran > 40 and replays > 10 * ran
