"""Resuming a searched placement, and every callback at once while the tuner really moves the model."""

import copy
import pickle

import pytest
import pytorch_lightning as pl

from perfkit import ActivationCheckpointing, PlacementStrategy, PlacementTuner, StepProfiler
from perfkit.placement import auto
from tests.lifecycle.test_nothing_is_left import model_state
from tests.simulated_devices.test_auto import MIB, wide_net
from tests.simulated_devices.test_tuner import alike  # noqa: F401 (a fixture)
from tests.support.placement import assert_same, fit, loader, make, residual_net, trainer_for
from tests.support.profiling import MemoryLogger


def test_a_resumed_fit_searches_again_only_if_something_has_changed(devices, simulated, monkeypatch):
    class SearchedError(Exception):
        pass

    def resume(strategy, data=None, **options):
        return fit(make(wide_net), strategy, data, ckpt_path="last.ckpt", max_epochs=2, **options)

    def search(*args):
        raise SearchedError

    simulated.memory.reset(capacity=5 * MIB)
    first = PlacementStrategy(devices=devices)
    fit(make(wide_net), first).save_checkpoint("last.ckpt")
    monkeypatch.setattr(auto, "_trace_where_it_fits", search)
    resumed, plain = resume(PlacementStrategy(devices=devices)), resume(None)
    assert resumed.strategy.plan == first.plan and len(set(resumed.model.weight_devices.values())) > 1
    assert_same(resumed.model.state_dict(), plain.model.state_dict())

    for offered, data, options in [
        (devices[:3], None, {}),
        (devices, loader(shape=(24, 8)), {}),
        (devices, None, {"callbacks": [ActivationCheckpointing(0.9)]}),
    ]:
        with pytest.raises(SearchedError):
            resume(PlacementStrategy(devices=offered), data, **options)
    simulated.memory.reset(capacity=MIB)
    with pytest.raises(SearchedError):
        resume(PlacementStrategy(devices=devices))


@pytest.mark.usefixtures("simulated", "alike")
@pytest.mark.parametrize("tool", ["lr_find", "fast_dev_run", "torch profiler"])
def test_every_callback_beside_lightnings_tools(devices, tool):
    def trained(*arguments, **options):
        options |= {"fast_dev_run": 8} if tool == "fast_dev_run" else {}
        options |= {"profiler": pl.profilers.PyTorchProfiler(".", "profile")} if "profiler" in tool else {}
        model, data = make(lambda: residual_net(blocks=2)), loader(12, (256, 8))
        trainer = trainer_for(*arguments, **options)
        if tool == "lr_find":
            pl.tuner.Tuner(trainer).lr_find(model, data, num_training=4, update_attr=False)
        pl.seed_everything(2, verbose=False)
        trainer.fit(model, data)
        return model, model_state(model, trainer)

    tuner, checkpointing = PlacementTuner(1, steps_per_trial=1), ActivationCheckpointing(0.9)
    plain, expected = trained()
    strategy = PlacementStrategy({"": devices[0]}, devices=devices[:2])
    model, found = trained(strategy, callbacks=[StepProfiler(), checkpointing, tuner], logger=MemoryLogger())
    assert_same(model.losses, plain.losses)
    assert checkpointing.plan.recompute and len({*tuner.state.rows, *map(str, tuner.state.trials)}) > 1
    assert found == expected
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_same(twin.state_dict(), plain.state_dict())
