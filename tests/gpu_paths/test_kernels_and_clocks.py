"""Triton launches, cuDNN's FLOPs, TF32 and device clocks."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from perfkit.measure import device_probe
from perfkit.measure.step_clock import Stamp
from perfkit.measure.timing import Timing
from perfkit.placement.operands import OperandMover
from perfkit.profiler import flops
from perfkit.recompute import pointer_escapes
from tests.recompute.support import assert_exact, leaf


def test_what_a_bare_triton_launch_could_write_is_kept():
    def kernel(tensor):
        torch._C.TensorBase.numpy(tensor.detach())[:4] = 7

    launcher = {"__name__": "triton.runtime.jit", "kernel": kernel}
    exec("def run(self, *args, grid, **kwargs): kernel(*args)", launcher)

    def program():
        x = leaf(16)
        y = x.sin()
        launcher["run"](None, y, grid=(1,))
        return y.cos().exp().sum(), [x]

    findings, replayed = assert_exact(program)
    assert findings.kept[("", "sin", 0), 0] == pointer_escapes.TRITON and "exp" in replayed


def test_a_real_launch_begins_where_the_watch_looks():
    triton = pytest.importorskip("triton")
    kernel, reasons = triton.jit(_does_nothing), []
    watch = pointer_escapes.PointerEscapeWatcher(lambda storage, reason: reasons.append(reason), None)
    with (
        pointer_escapes.profile_hook(watch.hook()),
        pytest.raises((RuntimeError, ValueError)),
    ):  # It needs a GPU's tensor.
        kernel[(1,)](torch.ones(4))
    assert reasons[0] == pointer_escapes.TRITON


def _does_nothing(pointer):
    pass


@pytest.mark.parametrize(
    ("mode", "rnn"),
    [(1, nn.RNN(3, 5)), (2, nn.LSTM(3, 5, 3, bidirectional=True, proj_size=2)), (3, nn.GRU(3, 5, 2))],
)
def test_cudnns_rnn_counts_each_weight_once_a_step(mode, rnn):
    settings = [mode, rnn.hidden_size, rnn.proj_size, rnn.num_layers, False, 0.0, True, rnn.bidirectional]
    expected = 2 * 7 * 4 * sum(weight.numel() for weight in rnn.parameters() if weight.dim() == 2)
    for name, passes in (("_cudnn_rnn", 1), ("_cudnn_rnn_backward", 2)):
        arguments = [argument.name for argument in getattr(torch.ops.aten, name).default._schema.arguments]
        values = [None] * arguments.index("mode") + settings
        assert arguments[len(values) - 1] == "bidirectional"
        assert flops._FORMULAS[f"aten::{name}"]([[7, 4, 3]], values) == passes * expected


def test_a_stages_time_leaves_out_the_hosts_wait_for_its_neighbour():
    start, end = Stamp(), Stamp()
    end.host = start.host + 0.1
    start.event = end.event = SimpleNamespace(synchronize=lambda: None, elapsed_time=lambda _: 4.0)
    assert start.device_ms_until(end) == 4 and start.ms_until(end) == pytest.approx(100)


@pytest.mark.parametrize(("kind", "is_behind"), [("cpu", False), ("cuda", True), ("mps", True)])
def test_a_known_device_is_not_judged_by_the_clock(kind, is_behind, monkeypatch):
    monkeypatch.setattr(device_probe, "time_calls", lambda *_: Timing(ms=10, host_ms=10 if is_behind else 1))
    assert device_probe._runs_behind_host(torch.device(kind), str) is is_behind


def test_one_stall_does_not_make_an_unknown_device_run_behind_the_host(monkeypatch):
    times = iter([Timing(10, 1), Timing(10, 9)])
    monkeypatch.setattr(device_probe, "time_calls", lambda *_: next(times, Timing(10, 1)))
    device = torch.device("privateuseone")
    assert not device_probe._runs_behind_host(device, str) and device_probe._runs_behind_host(device, str)


def test_an_operands_copy_is_freed_with_its_op():
    gc.disable()
    try:
        copy = OperandMover()._run_on(torch.device("meta"), weakref.ref, "ref", (torch.ones(2),), {})
        assert copy() is None
    finally:
        gc.enable()
