"""`perfkit replay`."""

import csv
import gc
import json
import sys
import time
import weakref
from pathlib import Path

import pytest
import torch

from perfkit import PlacementPlan
from perfkit.cli import main
from tests.support import nets
from tests.support.placement import Task, loader, make

pytestmark = pytest.mark.slow

MODEL = "tests.placement.test_replay:model"
steps = []


class Counted(Task):
    def training_step(self, batch, batch_idx):
        steps.append(batch_idx)
        time.sleep(0.3 * (batch_idx == 0 and len(steps) == 1))
        return super().training_step(batch, batch_idx)


def model():
    return make(task=Counted), next(iter(loader(1)))


def too_large():
    module, batch = model()
    module.net.register_forward_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    return module, batch


def too_large_for_python():
    module, batch = model()
    module.net.register_forward_hook(lambda *_: bytearray(2**60))
    return module, batch


@pytest.fixture
def replay(monkeypatch, capsys):
    def run(*arguments, model=MODEL):
        steps.clear()
        monkeypatch.setattr(
            sys, "argv", ["perfkit", "replay", model, "saved", "--csv", "times.csv", *arguments]
        )
        with pytest.raises(SystemExit) as ended:
            main()
        if ended.value.code:
            assert ended.value.code == 2 and not steps and not Path("times.csv").exists()
            return capsys.readouterr().err
        return list(csv.reader(Path("times.csv").read_text().splitlines()))

    return run


def save(name, placement, encoding="utf-8"):
    Path("saved", name).parent.mkdir(parents=True, exist_ok=True)
    Path("saved", name).write_text(json.dumps(placement), encoding)


def test_chosen_generations_are_timed_in_order_without_the_dropped_batches(replay):
    for generation in (0, 5, 10, 100, 110):
        save(f"checkpoints/gen_{generation}.JSON", {"": 0, "net.2": 1}, "utf-16")
    save("graph.json", {"format": "perfkit.step-graph"})
    options = "--batches", "3", "--drop-batches", "2", "--device-map", " CPU, cpu"
    rows = replay(*options, "--every", "10", "--last-generation", "100")
    assert [row[0] for row in rows] == ["0000", "0010", "0100"] and steps == [0, 1, 2, 3, 4] * 3
    assert all(len(row) == 4 and 0 < float(ms) < 300 for row in rows for ms in row[1:])

    rows = replay("--batches", "2", "--drop-batches", "0", "--device-map", "1=cpu,0=cpu", "--format", "Long")
    assert [row[0] for row in rows[:4]] == ["0000", "0000", "0005", "0005"] and len(rows) == 10
    assert float(rows[0][1]) > 300


def test_each_placement_frees_the_last_model_without_searching_older_objects(replay, monkeypatch):
    older, models, seen = [], [], []

    def on_fit_start(module):
        seen.append((any(ref() for ref in models), any(item is older for item in gc.get_objects())))
        models.append(weakref.ref(module))

    monkeypatch.setattr(Counted, "on_fit_start", on_fit_start)
    for name in ("a.json", "b.json"):
        save(name, {"": 0})
    replay("--batches", "1")
    assert seen == [(False, False)] * 2


def test_out_of_memory_is_a_result(replay):
    PlacementPlan(model="Task", devices=["cpu"], placement={"": 0}).save("saved/=a.json")
    save("b.json", {"net": 0})
    assert replay("--batches", "2", "--memory-limit", "2 KiB") == [["'=a", "-1", "-1"], ["b", "-1", "-1"]]
    assert replay("--format", "long", model=f"{__name__}:too_large") == [["'=a", "-1"], ["b", "-1"]]
    assert replay("--batches", "1", model=f"{__name__}:too_large_for_python") == [["'=a", "-1"], ["b", "-1"]]
    assert all(float(row[2]) > 0 for row in replay("--batches", "2", "--memory-limit", "1GiB"))


def test_a_nets_saved_generations_run_on_the_model_built_from_it(replay):
    net = nets.problem(nets.BRANCHY, batch_size=2).net
    Path("net.json").write_text(json.dumps(net.data))
    save("gen_0002.json", net.with_devices(dict.fromkeys(net.layers, 1) | {"stem": [1, 2]}, 1.0))
    assert "give its file as MODEL" in replay("--device-map", "cpu,cpu,cpu")
    ((label, ms),) = replay(
        "--batches", "1", "--batch-size", "2", "--device-map", "1=cpu,2=cpu", model="net.json"
    )
    assert label == "0002" and float(ms) > 0


def test_a_torchvision_model_goes_by_its_own_names(replay):
    save("split.json", {"features": 0, "model.classifier": 0})
    ((label, ms),) = replay(
        "--batches", "1", "--drop-batches", "0", "--batch-size", "1", model="squeezenet1_1"
    )
    assert label == "split" and float(ms) > 0


@pytest.mark.parametrize(
    ("last_file", "options", "message"),
    [
        ({"net.nine": 0}, [], "gen_2.json: placement: Counted has no module 'net.nine'"),
        ({"net": -1}, [], "gen_2.json: net"),
        ({}, [], "gen_2.json: it places no layer"),
        ({"net": 99}, [], "gen_2.json: device 99 (choose another with --device-map)"),
        ({"net": 1}, ["--device-map", "cpu"], "device 1, which --device-map lacks"),
        ({"net": 0}, ["--device-map", "cpu,0=cpu"], "needs an index of its own"),
        ({"net": 0}, ["--device-map", "gpu"], "no device 'gpu'"),
        ({"net": 0}, ["--memory-limit", "6"], "ambiguous"),
        ({"net": 0}, ["--every", "7"], "none of the generations 1 to 2"),
        ({"net": 0}, ["--csv", "saved/gen_1.json"], "one of the placements"),
    ],
)
def test_bad_input_is_refused_before_anything_is_timed(replay, last_file, options, message):
    save("gen_1.json", {"": 0})
    save("gen_2.json", last_file)
    assert message in replay(*options)


def test_a_missing_or_empty_folder_is_refused(replay):
    assert "cannot be listed" in replay()
    Path("saved").mkdir()
    assert "holds no .json file" in replay()
