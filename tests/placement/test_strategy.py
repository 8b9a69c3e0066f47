"""What needs no second device. The rest is in tests/simulated_devices."""

import copy
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from pytorch_lightning.loggers import CSVLogger
from torch import nn

from perfkit import PerfkitError, PlacementPlan, PlacementStrategy, load_plan
from perfkit.placement.operands import OperandMover
from perfkit.report.placement_picture import placement_svg
from tests.support.placement import Task, assert_same_training, fit, make

SAMPLE = Path(__file__).parents[1] / "samples" / "placement-plan-v1.json"


def test_one_device_installs_nothing_and_logs_its_plan():
    class Watched(Task):
        def on_train_epoch_end(self):
            hooks = [module._forward_pre_hooks for module in self.modules()]
            self.installed = any(hooks) or torch.overrides._get_current_function_mode_stack()

    plain, placed, logger = make(), make(task=Watched), CSVLogger("logs")
    strategy = PlacementStrategy({"": " CPU ", "net.1": torch.device("cpu"), "net.2": "cpu:0"})
    fit(plain)
    fit(placed, strategy, logger=logger, log_every_n_steps=1)
    assert_same_training(placed, plain)
    assert not placed.installed
    plan = load_plan(Path(logger.log_dir, "plans/placement.json"))
    assert plan == strategy.plan and (plan.model, plan.input_shapes) == ("Watched", [[6, 8], [6]])
    assert plan.devices == ["cpu"] and plan.placement["net.1.norm"] == 0
    ElementTree.parse(Path(logger.log_dir, "plans/placement.svg"))


@pytest.mark.parametrize(
    ("placement", "devices", "message"),
    [
        ({"": "gpu"}, None, "no device 'gpu'. The nearest are .*'cpu'"),
        ({"": "cuda:99"}, None, "no device 'cuda:99'"),
        ({"": "meta"}, None, "no device 'meta'"),
        ({"": None}, None, "no device 'None'"),
        ({"net": 1}, ["cpu"], r"placement\['net'\]: there is no device 1 among \['cpu'\]"),
        ("auto", "cpu", "Give a list"),
        ("auto", [], "Give a list"),
        (["cpu"], None, "is not a placement"),
        ("atuo", None, "atuo: cannot be read"),
        (SAMPLE, ["cpu"], "the plan's 'net.2': there is no device 1"),
    ],
)
def test_bad_arguments_are_refused_at_once(placement, devices, message):
    with pytest.raises(PerfkitError, match=message):
        PlacementStrategy(placement, devices=devices)


@pytest.mark.parametrize(("name", "nearest"), [("net.1.nrom", "net.1.norm"), ("2.relu", "net.2.relu")])
def test_an_unknown_module_is_refused_with_the_nearest(name, nearest):
    with pytest.raises(PerfkitError, match=re.escape(f"no module '{name}'. The nearest are '{nearest}'")):
        fit(make(), PlacementStrategy({name: "cpu"}))


def test_weights_without_values_are_refused():
    with pytest.raises(PerfkitError, match="'net' are on the meta device"):
        fit(make(lambda: nn.Linear(8, 4, device="meta")), PlacementStrategy({"": "cpu"}))


def test_the_sample_plan_opens_prints_and_runs():
    plan = load_plan(SAMPLE)
    assert str(plan).splitlines() == [
        "Placement of Task for inputs 6×8, 6: 1.50 ms predicted",
        "  cuda:0: 3 layers, peak 2.0 KiB ((root) to net.1)",
        "  cuda:1: 3 layers, peak 4.0 KiB (net.2 to net.4)",
    ]
    fit(make(), PlacementStrategy(plan, devices=["cpu", "cpu"]))


def test_a_plan_with_a_device_that_it_does_not_list_is_refused():
    Path("plan.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | {"placement": {"net": 2}}))
    with pytest.raises(PerfkitError, match="'net' is on device 2, but the devices are 0 to 1"):
        load_plan("plan.json")


def test_the_picture_keeps_names_as_text_and_stays_small_for_a_large_model():
    placement = {"<script>$a$&\x00": 1} | {f"blocks.{index}": index // 250 for index in range(500)}
    svg = placement_svg(PlacementPlan(model="A--B", devices=["cuda:0", "cuda:1"], placement=placement))
    picture = ElementTree.fromstring(svg)
    assert not list(picture.iter("{http://www.w3.org/2000/svg}script"))
    assert float(picture.get("height").removesuffix("pt")) < 300
    assert "blocks.250  [cuda:1]" in svg and "cuda:0 (250 of 501)" in svg


def test_a_deep_copy_is_not_drawn_to_the_device_of_what_was_copied_before():
    """`Tensor.__deepcopy__` gets the memo as an argument, and the tensors in it are no operands."""
    tensors = [torch.ones(100, device="meta"), torch.ones(2)]
    mover = OperandMover()
    mover.configure([tensor.device for tensor in tensors], ())
    with mover:
        assert [tensor.device.type for tensor in copy.deepcopy(tensors)] == ["meta", "cpu"]
