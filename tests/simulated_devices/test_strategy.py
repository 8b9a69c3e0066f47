"""PlacementStrategy with the user's own mapping: the same results, from other devices."""

import copy
import functools
import pickle
import subprocess
import sys

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

import perfkit
from perfkit import PerfkitError, PlacementStrategy
from tests.support.placement import (
    QUIET,
    Task,
    assert_same,
    assert_same_training,
    fit,
    loader,
    make,
    residual_net,
    scatter,
    trainer_for,
)


def halves(devices):
    return {"": devices[0], "net.2": devices[1], "net.3": devices[1], "net.4": devices[1]}


def test_the_devices_refuse_mixed_operands(devices):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=devices[0]) + torch.ones(2, device=devices[1])


@pytest.mark.parametrize("seed", range(3))
def test_any_module_on_any_device(devices, seed):
    plain, placed = make(), make().watch_outputs()
    mapping = scatter(placed, [*devices, "cpu"], seed)
    weights = list(placed.parameters())
    fit(plain)
    random_state = torch.get_rng_state()
    fit(placed, PlacementStrategy(mapping))

    assert_same_training(placed, plain)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert placed.output_devices == {name: mapping[name] for name in placed.output_devices}
    for name, device in placed.weight_devices.items():
        assert device == mapping[name.rpartition(".")[0]]
        assert placed.state_devices[name] == {"step": "cpu", "exp_avg": device, "exp_avg_sq": device}
    for before, after in zip(weights, placed.parameters(), strict=True):
        assert after is before and type(after) is nn.Parameter and after.device.type == "cpu"
    assert not torch.overrides._get_current_function_mode_stack()
    assert not any(module._forward_pre_hooks for module in placed.modules())


def test_resnet18(devices):
    torchvision = pytest.importorskip("torchvision")
    build = functools.partial(torchvision.models.resnet18, num_classes=4)
    plain, placed = (make(build, optimizer=torch.optim.SGD) for _ in range(2))
    data = loader(2, (4, 3, 32, 32))
    fit(plain, data=data)
    fit(placed, PlacementStrategy(scatter(placed, devices)), data)
    assert_same_training(placed, plain)
    assert set(placed.weight_devices.values()) == set(devices)


def test_gpt2_keeps_its_tied_weight_with_the_first_user(devices):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(**sizes, **dropout, attn_implementation="eager")
    plain, placed = (make(lambda: transformers.GPT2LMHeadModel(config)) for _ in range(2))
    mapping = scatter(placed, devices) | {"net.transformer.wte": devices[0], "net.lm_head": devices[1]}
    data = loader(2, (2, 8), tokens=32)
    fit(plain, data=data)
    fit(placed.watch_outputs(), PlacementStrategy(mapping), data)
    assert_same_training(placed, plain)
    assert placed.net.lm_head.weight is placed.net.transformer.wte.weight
    assert placed.weight_devices["net.transformer.wte.weight"] == devices[0]
    assert placed.output_devices["net.lm_head"] == devices[1]


def test_a_cut_between_blocks_costs_one_copy_each_way(devices, simulated):
    class Watched(Task):
        def on_train_batch_start(self, *_):
            simulated.copies.clear()

        def on_after_backward(self):
            self.copies = list(simulated.copies)

    model = make(task=Watched)
    fit(model, PlacementStrategy(halves(devices)))
    activation, labels = 6 * 8 * 4, 6 * 8
    between = [entry for entry in model.copies if "cpu" not in entry and entry[2] > 4]
    assert between == [
        ("sim:0", "sim:1", activation),
        ("sim:0", "sim:1", labels),
        ("sim:1", "sim:0", activation),
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_clip_val": 0.1, "accumulate_grad_batches": 3},
        {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
        {"precision": "64-true"},
    ],
    ids=["norm", "value", "double"],
)
def test_clipping_accumulation_and_precision(devices, options):
    plain, placed = (make(optimizer=torch.optim.SGD) for _ in range(2))
    fit(plain, **options)
    fit(placed, PlacementStrategy(halves(devices)), **options)
    assert_same_training(placed, plain)


@pytest.mark.parametrize("seed", range(3))
def test_clipping_by_norm_rounds_alike_under_any_placement(devices, seed):
    plain, placed = make(), make()
    fit(plain, gradient_clip_val=0.1)
    trainer = fit(placed, PlacementStrategy(scatter(placed, devices, seed)), gradient_clip_val=0.1)
    assert_same_training(placed, plain)
    assert len(set(placed.weight_devices.values())) > 1
    assert "clip_grad_by_norm" not in vars(trainer.precision_plugin)


def test_mixed_precision_covers_each_kind_of_device_or_is_refused(devices):
    plain, placed = (
        make(lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4))) for _ in "ab"
    )
    strategy = PlacementStrategy({"": devices[0], "net.1": "cpu"})
    if "simdev" in sys.modules:
        with pytest.raises(PerfkitError, match="needs autocast, which sim:0 does not have"):
            fit(placed, strategy, precision="bf16-mixed")
        return
    dtypes = set()
    for layer in placed.net:
        layer.register_forward_hook(lambda module, args, output: dtypes.add(output.dtype))
    fit(plain, precision="bf16-mixed")
    fit(placed, strategy, precision="bf16-mixed")
    assert dtypes == {torch.bfloat16}
    assert placed.losses == pytest.approx(plain.losses, abs=0.02)


def test_validate_test_and_predict_leave_a_model_that_trains(devices):
    results = []
    for strategy in (None, PlacementStrategy(scatter(make(), devices))):
        model, trainer = make(), trainer_for(strategy)
        found = [run(model, loader(), verbose=False) for run in (trainer.validate, trainer.test)]
        found.append(trainer.predict(model, loader()))
        trainer.fit(model, loader(), loader(2))
        results.append([*found, trainer.callback_metrics["val_loss"], model.state_dict()])
    assert_same(results[1], results[0])


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.Adagrad])
def test_resuming_under_another_placement_equals_training_straight_on(devices, optimizer):
    def model():
        return make(lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)), optimizer=optimizer)

    straight, resumed, data = model(), model(), loader(2)
    fit(straight, data=data, max_epochs=2)
    best = pl.callbacks.ModelCheckpoint(".", "half", monitor="loss")
    first = PlacementStrategy({"": devices[0], "net.2": devices[1]})
    fit(model(), first, data, callbacks=[best], enable_checkpointing=True)
    second = PlacementStrategy({"": devices[1], "net.2": devices[0]})
    fit(resumed, second, data, ckpt_path="half.ckpt", max_epochs=2)

    assert_same(resumed.state_dict(), straight.state_dict())
    for name, device in {"net.0.weight": devices[1], "net.2.bias": devices[0]}.items():
        state = resumed.state_devices[name]
        assert state.pop("step") == "cpu" and set(state.values()) == {device}


def test_a_checkpoint_loads_where_the_devices_do_not_exist(devices, warm_start):
    warm_start("torch")

    def tied():
        net = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4))
        net[1].weight = net[0].weight
        return net

    model, best = make(tied), pl.callbacks.ModelCheckpoint(".", "end", monitor="loss")
    fit(
        model,
        PlacementStrategy({"": devices[0], "net.1": devices[1]}),
        callbacks=[best],
        enable_checkpointing=True,
    )
    subprocess.run([sys.executable, "-c", "import torch; torch.load('end.ckpt')"], check=True)
    state, fresh = torch.load("end.ckpt")["state_dict"], make(tied)
    fresh.load_state_dict(state)
    assert_same(fresh.state_dict(), model.state_dict())
    assert state["net.0.weight"].data_ptr() == state["net.1.weight"].data_ptr()


def test_manual_optimization_with_hooks_that_mix_devices(devices):
    class Manual(Task):
        def __init__(self, net):
            super().__init__(net)
            self.automatic_optimization = False
            self.teacher = copy.deepcopy(net).requires_grad_(False)

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), 0.1, 0.9) for part in (self.net[:2], self.net[2:])]

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            for optimizer in self.optimizers():
                optimizer.step()

        @torch.no_grad()
        def on_train_batch_end(self, *_):
            torch._foreach_lerp_(list(self.teacher.parameters()), list(self.net.parameters()), 0.1)
            self.losses.append(
                torch.stack([weight.grad.norm() for weight in self.net.parameters()]).sum().item()
            )

    plain, placed = make(task=Manual), make(task=Manual)
    fit(plain)
    fit(placed, PlacementStrategy(scatter(placed, [*devices, "cpu"])))
    assert_same_training(placed, plain)


def test_metrics_and_self_device(devices):
    torchmetrics = pytest.importorskip("torchmetrics")

    class Measured(Task):
        def __init__(self, net):
            super().__init__(net)
            self.error = torchmetrics.MeanSquaredError()

        def training_step(self, batch, batch_idx):
            self.seen = str(self.device), str(batch[0].device), str(self.error.device)
            self.error(self(batch[0]).sum(1), batch[1].float())
            self.log("error", self.error, on_step=False, on_epoch=True)
            return super().training_step(batch, batch_idx)

    placed = make(task=Measured)
    found = fit(placed, PlacementStrategy(halves(devices))).callback_metrics["error"]
    assert_same(found, fit(make(task=Measured)).callback_metrics["error"])
    assert placed.seen == (devices[0],) * 3 and placed.device.type == placed.error.device.type == "cpu"


def test_weights_keep_their_hooks_and_attributes(devices):
    model, calls = make(), []
    weight = model.net[4].weight
    weight.no_decay = True
    weight.register_hook(lambda gradient: calls.append(str(gradient.device)))
    weight.register_post_accumulate_grad_hook(lambda weight: calls.append(weight.no_decay))
    fit(model, PlacementStrategy(halves(devices)), loader(1))
    model.loss(next(iter(loader()))).backward()
    assert calls == [devices[1], True, "cpu", True] and vars(weight) == {"no_decay": True}


def test_a_failed_step_leaves_a_plain_model_and_its_own_error(devices):
    class Failing(Task):
        def training_step(self, batch, batch_idx):
            self.kept = self.loss(batch)
            self.copied = copy.deepcopy(self.net[1].dropout), pickle.dumps(self.net[1].relu)
            raise KeyError("the user's own")

    model = make(task=Failing)
    with pytest.raises(KeyError, match="the user's own"):
        fit(model, PlacementStrategy(halves(devices)))
    assert not torch.overrides._get_current_function_mode_stack()
    assert_same(dict(model.named_parameters()), dict(make().named_parameters()))
    assert model.copied[0](torch.ones(2)).device.type == "cpu"
    model.loss(next(iter(loader()))).backward()


def test_a_model_built_in_configure_model_is_never_whole_on_one_device(devices, simulated):
    class Late(Task):
        def configure_model(self):
            self.net = residual_net(64)

    model = make(nn.Identity, Late)
    trainer_for(PlacementStrategy(halves(devices))).validate(model, loader(1), verbose=False)
    assert max(simulated.memory.peak.values()) < 0.9 * sum(weight.nbytes for weight in model.parameters())


def test_an_unknown_name_is_refused_before_anything_moves(devices, simulated):
    with pytest.raises(PerfkitError, match=r"no module 'net.1.frist'. The nearest are 'net.1.first'"):
        fit(make(), PlacementStrategy({"": devices[0], "net.1.frist": devices[1]}))
    with pytest.raises(PerfkitError, match=r"no device 'sim:4'. The nearest are 'sim:\d'"):
        PlacementStrategy({"net": "sim:4"})
    assert not simulated.copies


def test_a_saved_plan_runs_again_and_on_other_devices(devices):
    strategy, again, swapped = PlacementStrategy(halves(devices)), make(), make()
    fit(make(), strategy)
    strategy.plan.save("plan.json")
    assert strategy.plan.input_shapes == [[6, 8], [6]] and strategy.plan.devices == devices[:2]
    fit(again, PlacementStrategy("plan.json"))
    fit(swapped, PlacementStrategy(perfkit.load_plan("plan.json"), devices=devices[1::-1]))
    assert [again.weight_devices[name] for name in ("net.0.bias", "net.4.bias")] == devices[:2]
    assert [swapped.weight_devices[name] for name in ("net.4.bias", "net.0.bias")] == devices[:2]


def test_the_lightning_package(devices):
    lightning = pytest.importorskip("lightning.pytorch")
    import perfkit.lightning

    class Other(lightning.LightningModule):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def training_step(self, batch, batch_idx):
            output = self.net(batch[0])
            self.seen = str(output.device)
            return nn.functional.cross_entropy(output, batch[1])

        configure_optimizers, make_optimizer = Task.configure_optimizers, torch.optim.Adam

    plain, placed = make(), make(task=Other)
    fit(plain)
    torch.manual_seed(2)
    strategy = perfkit.lightning.PlacementStrategy(halves(devices))
    lightning.Trainer(strategy=strategy, max_epochs=1, **QUIET).fit(placed, loader())
    assert_same(placed.state_dict(), plain.state_dict())
    assert placed.seen == devices[1]
