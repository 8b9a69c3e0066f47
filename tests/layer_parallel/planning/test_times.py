"""Measuring shards, the cache, and DeepPool's profiles."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torchvision

from perfkit import PerfkitError
from perfkit.errors import PerfkitWarning
from perfkit.formats.kernel import Kernel, KernelTimes
from perfkit.layer_parallel import shard_timing
from perfkit.layer_parallel.planning.aten import ACTIVATIONS
from perfkit.layer_parallel.planning.deeppool import read_profile
from perfkit.layer_parallel.planning.hardware import Shard
from perfkit.layer_parallel.planning.planner import shards_to_time
from perfkit.layer_parallel.planning.profile import Profile
from perfkit.layer_parallel.planning.time_cache import TimeCache
from perfkit.layer_parallel.shard_timing import ShardTimer, update_bandwidth
from perfkit.measure.device_probe import probe_local_link
from tests.layer_parallel.planning.support import DEEPPOOL, SAMPLES, Branchy, needs_deeppool, traced

CPU = torch.device("cpu")
DEVICES = [CPU, pytest.param(torch.device("cuda", 0), marks=pytest.mark.cuda)]
CONV = Kernel("conv", (8, 3, 8, 8), filters=8, window=(3, 3), padding=(1, 1))
RELU = Kernel("relu", (8, 8, 8, 8))


def whole(*kernels):
    return [Shard(kernel, kernel) for kernel in kernels]


@pytest.mark.parametrize("device", DEVICES)
def test_every_shard_is_measured_once_and_the_random_state_is_kept(device):
    shards = shards_to_time(traced(Branchy(), 2, 3, 8, 8), 2)
    names = [
        name + end for name in sorted(ACTIVATIONS) for end in ("", "_") if hasattr(torch.ops.aten, name + end)
    ]
    shards += whole(*(Kernel(name, (2, 3)) for name in (*names, "scale")), Kernel("max_pool", (1, 1, 4, 4)))
    state, first, second = torch.get_rng_state(), ShardTimer(device), ShardTimer(device)
    with torch.inference_mode():
        times = first.times(shards)
    assert torch.equal(state, torch.get_rng_state())
    assert all(0 < time.ms < 1000 and time.origin == "measured" for time in times.values())
    assert second.times(shards) == times
    assert (first.measured, second.measured) == (len(shards), 0)


def test_the_key_is_layer_shape_dtype_hardware_and_torch_version(monkeypatch):
    def is_measured(kernel):
        timer = ShardTimer(CPU)
        timer.times(whole(kernel))
        return timer.measured == 1

    assert is_measured(CONV) and not is_measured(CONV)
    for change in ({"stride": (2, 2)}, {"shape": (4, 3, 8, 8)}, {"dtype": "float64"}):
        assert is_measured(replace(CONV, **change))
    monkeypatch.setattr(torch, "__version__", "9.9")
    assert is_measured(CONV)
    monkeypatch.setattr(shard_timing, "describe_hardware", lambda device: "another")
    assert is_measured(CONV)


def test_a_shard_that_does_not_fit_is_never_chosen_nor_cached(monkeypatch):
    def too_large(kernel, device):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(shard_timing, "_step_of", too_large)
    timer = ShardTimer(CPU)
    assert [time.ms for time in timer.times(whole(CONV)).values()] == [float("inf")]
    assert not timer.cache.read()


ADDER = """
import sys
from perfkit.formats.kernel import Kernel
from perfkit.layer_parallel.planning.time_cache import TimeCache
for index in range(1, 26):
    TimeCache("a", "b").add({Kernel("relu", (int(sys.argv[1]), index)): float(index)})
"""


@pytest.mark.slow
def test_processes_that_add_at_once_lose_nothing():
    root = Path(__file__).parents[2]
    jobs = [
        subprocess.Popen([sys.executable, "-W", "error", "-c", ADDER, str(at)], cwd=root) for at in range(4)
    ]
    assert [job.wait() for job in jobs] == [0] * 4
    expected = {Kernel("relu", (at, index)): index for at in range(4) for index in range(1, 26)}
    assert TimeCache("a", "b").read() == expected


def test_a_damaged_or_unwritable_cache_costs_only_a_warning(tmp_path, monkeypatch):
    TimeCache("a", "b").add({CONV: 1.0})
    TimeCache("a", "b").path.write_text('{"format": "perfkit.ker')
    with pytest.warns(PerfkitWarning, match="damaged"):
        TimeCache("a", "b").add({RELU: 2.0})
    assert TimeCache("a", "b").read() == {RELU: 2.0}
    (tmp_path / "a file").touch()
    monkeypatch.setenv("PERFKIT_CACHE", str(tmp_path / "a file"))
    cache = TimeCache("a", "b")
    with pytest.warns(PerfkitWarning, match="Set PERFKIT_CACHE"):
        cache.add({RELU: 2.0})
    assert cache.read() == {RELU: 2.0}


def test_the_cache_sample_opens():
    assert KernelTimes.load(SAMPLES / "kernel-times-v1.json").times[0].kernel == CONV


def test_a_kernel_that_does_not_fit_in_host_memory_takes_for_ever_and_is_not_cached():
    huge, timer = Kernel("relu", (2**29, 2**29)), ShardTimer(CPU)
    assert timer.times([Shard(huge, huge)])[Shard(huge, huge)].ms == float("inf")
    assert not timer.cache.read()
    with pytest.raises(RuntimeError, match="negative"):
        shard_timing.time_kernel(Kernel("relu", (2, -1)), CPU)


def test_an_optimizers_speed_is_measured_without_touching_it():
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    assert update_bandwidth(optimizer, CPU) > 0
    assert not optimizer.state and model.weight.grad is None
    assert update_bandwidth(torch.optim.LBFGS(model.parameters()), CPU) is None


@pytest.mark.parametrize("device", DEVICES)
def test_the_local_link_is_measured_without_a_job(device):
    bandwidth, latency_ms = probe_local_link(device)
    assert bandwidth > 0 and latency_ms > 0 and not torch.distributed.is_initialized()


def test_a_profile_loads_into_the_cache_with_backward_under_its_own_layer(tmp_path):
    profile = Profile.load(SAMPLES / "small.prof")
    (stored,) = (KernelTimes.load(path) for path in (tmp_path / "cache").glob("*.json"))
    times = {entry.kernel: entry.ms for entry in stored.times}
    assert times[CONV] == pytest.approx(0.402 + 0.95 - 0.15)
    assert times[RELU] == pytest.approx(0.25)
    assert profile.passed_over == ["lstm"]


def test_what_a_profile_lacks_is_estimated_and_never_free():
    profile = Profile.load(SAMPLES / "small.prof")
    half, larger = replace(CONV, filters=4), replace(CONV, filters=64)
    asked = [Shard(replace(CONV, bias=True), CONV), Shard(half, CONV), *whole(larger, Kernel("gelu", (1, 1)))]
    known, scaled, unknown, tiny = profile.times(asked).values()
    assert [time.origin for time in (known, scaled, unknown, tiny)] == [
        "measured",
        "scaled",
        *["estimated"] * 2,
    ]
    assert 0 < tiny.ms < scaled.ms < known.ms < unknown.ms


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_as_people_save_it(tmp_path, encoding):
    text = (SAMPLES / "small.prof").read_text().replace("conv2d", "Conv2D").replace('":', '": ')
    (tmp_path / "saved.prof").write_bytes(text.replace("\n", " \r\n\r\n").encode(encoding))
    assert read_profile(tmp_path / "saved.prof").times == read_profile(SAMPLES / "small.prof").times


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no row of a layer"),
        (b"\x80\x81 binary", "Save it as UTF-8"),
        (b"\n\nhello world", "line 3: 'hello world' is not a row"),
        (b"conv2d{oops}[1][1,1,1] 1 1 1", "line 1: not valid JSON"),
        (b"conv2d{}[1][1,1,1] 1 1 1", 'no "out_channels"'),
        (b"ReLU2d{}[1][1,1,1] -1 1 1", "total_ms"),
        (b"ReLU2d{}[1][1,1,1] nan 1 1", "total_ms"),
        (b"ReLU2d{}[0][1,1,1] 1 1 1", "batch"),
        (b"ReLU2d{}[1][1,1] 1 1 1", "3 sizes"),
        (b'maxPool2d{"kernel_size":5}[1][1,2,2] 1 1 1', "larger than its input"),
    ],
)
def test_a_bad_profile_is_refused_by_line(tmp_path, content, message):
    (tmp_path / "bad.prof").write_bytes(content)
    with pytest.raises(PerfkitError, match=f"bad.prof.*{message}"):
        Profile.load(tmp_path / "bad.prof")


@needs_deeppool
def test_vgg16_totals_what_its_profile_does():
    """DeepPool's planner makes it 60.5 ms, since rows of one key overwrite each other."""
    lines = [line.split() for line in (DEEPPOOL / "A100_vgg.prof").read_text().splitlines()]
    shape, kernels = (32, 3, 224, 224), []
    for width in torchvision.models.vgg.cfgs["D"]:
        if width == "M":
            kernels.append(Kernel("max_pool", shape, window=(2, 2), stride=(2, 2)))
        else:
            kernels.append(Kernel("conv", shape, filters=width, window=(3, 3), padding=(1, 1)))
            kernels.append(Kernel("relu_", kernels[-1].output_shape))
        shape = kernels[-1].output_shape
    for features, filters in ((25088, 4096), (4096, 4096), (4096, 1000)):
        kernels.append(Kernel("linear", (32, features), filters=filters))
    shards = whole(*kernels, *[Kernel("relu_", (32, 4096))] * 2)
    times = Profile.load(DEEPPOOL / "A100_vgg.prof").times(shards)
    assert {time.origin for time in times.values()} == {"measured"}
    assert ["SUM(avg)", "53.734"] in lines
    assert sum(times[shard].ms for shard in shards) == pytest.approx(53.734, rel=0.002)


@needs_deeppool
def test_a_bottlenecks_row_is_divided_among_its_traced_kernels():
    block = torchvision.models.resnet.Bottleneck(2048, 512, base_width=128)
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 2048, 1), block, torch.nn.Flatten())
    _, fork, *inside, _ = traced(model, 2, 1, 7, 7, batch_size=32).layers
    shards = whole(fork.kernels[-1], *(kernel for layer in inside for kernel in layer.kernels))
    times = Profile.load(DEEPPOOL / "A100_wrn.prof").times(shards)
    assert {time.origin for time in times.values()} == {"measured"}
    assert sum(times[shard].ms for shard in shards) == pytest.approx(2.881, rel=0.05)
