"""Checkpoints and the best model, from the fit to the registry."""

import copy
import shutil
import warnings
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

import perfkit
from perfkit import PerfkitError, mlflow_logger
from perfkit.errors import PerfkitWarning
from perfkit.tracking.store import Store
from perfkit.trainer.model_copy import standalone_copy
from perfkit.trainer.model_signature import signature_of
from tests.support.profiling import Regression, loader, make_trainer, same_weights
from tests.support.ranks import on_ranks
from tests.support.tracking import artifacts_of, only_run, spools, steps_of
from tests.tracking.best_models import INPUT, Scored, best_output, load_without_perfkit, on_each_rank, train

mlflow = pytest.importorskip("mlflow")
pytestmark = pytest.mark.usefixtures("quick_writer")


def aliases(client, experiment="e"):
    """Returns the aliases of each checkpoint in the run, by its folder."""
    files = artifacts_of(only_run(client, experiment))
    folders = [path.rpartition("/")[0] for path in files if path.endswith(".ckpt")]
    return {folder.partition("-")[0]: files[f"{folder}/aliases.txt"].decode() for folder in folders}


@pytest.mark.slow
def test_the_best_model_loads_without_perfkit_after_every_strategy(client):
    expected = {name: best_output(name, "min") for name in ("one device", "placement")}
    expected |= on_ranks(4, on_each_rank, ["ddp", "fsdp2", "pipeline", "layer parallel"], None, 4)[0]
    (loaded,) = on_ranks(1, load_without_perfkit, client.tracking_uri, list(expected))
    for name, output in expected.items():
        assert loaded[name] == (output, output), name
        run = only_run(client, name)  # Each rank and each of the pipeline's replicas made a logger.
        assert run.info.status == "FINISHED" and len(steps_of(client, run, "score")) == 3


def test_the_best_model_has_a_signature_and_changes_nothing_in_this_process(client, monkeypatch):
    plain, state = train(False, Scored(0.9)).lightning_module, torch.get_rng_state()
    logger, forward = mlflow_logger("e", best_model=True), Scored.forward
    trainer = train(logger, Scored(0.9))
    assert same_weights(trainer.lightning_module, plain) and torch.equal(torch.get_rng_state(), state)

    run = only_run(client, "e")
    (output,) = client.get_run(logger.run_id).outputs.model_outputs
    assert (logger.model_uri, output.step) == (f"models:/{output.model_id}", 2)
    assert not client.search_registered_models() and not any(".perfkit" in it for it in artifacts_of(run))
    info = mlflow.models.get_model_info(logger.model_uri)
    assert (info.signature.inputs.inputs[0].shape, info.signature.outputs.inputs[0].shape) == (
        (-1, 4),
        (-1, 1),
    )
    (requirements,) = Path("mlruns/artifacts/models").rglob("requirements.txt")
    assert "lightning==" in requirements.read_text() and "perfkit" not in requirements.read_text()

    mlflow.register_model(logger.model_uri, "moved")
    shutil.move("mlruns", "elsewhere/mlruns")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (moved := Store.at("sqlite:///elsewhere/mlruns/mlflow.db")).uri)
    moved.client()
    best = Scored.load_from_checkpoint(
        trainer.checkpoint_callback.best_model_path.replace("mlruns", "elsewhere/mlruns")
    )
    for uri in (f"models:/{output.model_id}", "models:/moved/1"):
        assert torch.equal(mlflow.pytorch.load_model(uri)(INPUT), best(INPUT))
    assert Scored.forward is forward and not torch.equal(best(INPUT), plain(INPUT))


def test_a_delivery_that_is_repeated_makes_one_model_and_one_version(client, monkeypatch):
    from perfkit.tracking import logged_models

    send = logged_models.send_model
    monkeypatch.setattr(logged_models, "send_model", lambda *arguments: [send(*arguments) for _ in range(2)])
    logger, model = mlflow_logger("e", best_model="it's <mine>"), Regression()
    make_trainer(logger=logger).fit(model, loader(8))  # It has no checkpoint, and no forward.
    assert logger.model_uri == "models:/it's <mine>/1" and len(client.search_model_versions()) == 1
    assert len(client.search_logged_models([logger.experiment_id])) == 1
    loaded = mlflow.pyfunc.load_model(logger.model_uri)
    assert loaded.predict(INPUT.numpy()).tolist() == model.eval().net(INPUT).tolist()


def test_only_a_fit_that_ends_well_logs_a_model_and_a_fault_in_that_ends_nothing(client):
    class Fails(Scored):
        def on_fit_end(self):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train(failed := mlflow_logger("failed", best_model=True), Fails(), 1)
    model = Scored()
    model.stream = (line for line in ())
    with pytest.warns(PerfkitWarning, match="could not log the best model.*generator"):
        train(unsaved := mlflow_logger("unsaved", best_model=True), model, 1)
    assert failed.model_uri is unsaved.model_uri is None
    assert only_run(client, "unsaved").info.status == "FINISHED"


def test_a_copy_keeps_ties_parametrizations_and_the_users_hooks():
    model = Scored()
    model.net[4].weight = model.net[2].weight
    nn.utils.parametrizations.weight_norm(model.net[0])
    model.net[1].register_forward_hook(lambda module, inputs, output: output + 1)
    model.profiler, model.last_output = perfkit.StepProfiler(), model(INPUT)
    with standalone_copy(model) as made:
        twin = made.model
    assert twin.net[4].weight is twin.net[2].weight is not model.net[2].weight
    assert twin.profiler is None and torch.equal(twin(INPUT), model(INPUT))


def test_a_signature_names_several_tensors_and_frees_the_sizes_that_may_vary():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(9, 3)

        def forward(self, ids, mask=None, labels=None):
            return {"states": (states := self.embed(ids) * mask[..., None]), "mean": states.mean(1)}

    ids = torch.ones(2, 6, dtype=torch.long)
    signature = signature_of(Tagger(), {"ids": ids, "mask": ids.bool(), "labels": ids, "text": ["a", "b"]})
    specs = [
        (it.name, str(it.type), it.shape) for it in (*signature.inputs.inputs, *signature.outputs.inputs)
    ]
    assert specs == [
        ("ids", "int64", (-1, -1)),
        ("mask", "bool", (-1, -1)),
        ("states", "float32", (-1, -1, 3)),
        ("mean", "float32", (-1, 3)),
    ]


@pytest.mark.parametrize("log_model", [True, "all"])
def test_the_top_k_arrive_during_training_and_one_is_best(client, log_model):
    class Watch(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            trainer.logger.run._supervisor.hurry()
            seen.append(aliases(client))

    def dropped(*epochs):
        return {f"epoch={it}": "[]" for it in epochs if log_model == "all"}

    seen = []
    train(mlflow_logger("e", log_model=log_model), epochs=6, also=[Watch()])
    assert seen[2] == {"epoch=0": "[]", "epoch=1": "['latest', 'best']"}
    assert seen[3] == seen[4] == {"epoch=1": "['best']", "epoch=2": "['latest']"} | dropped(0)
    assert aliases(client) == {"epoch=1": "[]", "epoch=4": "['latest', 'best']"} | dropped(0, 2)
    tags = only_run(client, "e").data.tags
    assert tags["perfkit.best_checkpoint"] == "epoch=4-step=5/epoch=4-step=5.ckpt"
    assert tags["perfkit.best_score"] == "score=0.5"


def test_outdated_checkpoints_do_not_pile_up_while_nothing_is_sent(client):
    class Count(pl.Callback):
        def on_train_end(self, trainer, module):
            self.waiting = sorted(file.name for file in spools()[0].folder.rglob("*.ckpt"))

    saver = ModelCheckpoint(monitor="score", save_last=True)
    train(mlflow_logger("e", log_model=True), epochs=5, saver=saver, also=[count := Count()])
    assert count.waiting == ["epoch=4-step=5.ckpt", "last.ckpt"]
    assert aliases(client) == {"epoch=4": "['best']", "last": "['latest']"}


def test_a_fit_resumes_from_a_run_and_the_run_keeps_one_best(client):
    straight = train(False, epochs=4).lightning_module
    first = train(mlflow_logger("e", log_model=True, checkpoint_path_prefix="saved/"))
    uri, best = (
        f"runs:/{first.logger.run_id}",
        Scored.load_from_checkpoint(first.checkpoint_callback.best_model_path),
    )
    shutil.rmtree("mlruns/e")  # as on another machine

    logger = mlflow_logger("e", log_model=True, checkpoint_path_prefix="saved")
    with warnings.catch_warnings(action="ignore"):  # Lightning forgets the scores.
        second = train(logger, epochs=4, saver=ModelCheckpoint("new", monitor="score"), ckpt_path=uri)
    assert same_weights(second.lightning_module, straight) and second.ckpt_path == uri
    assert aliases(client) == {
        "saved/epoch=1": "['best']",
        "saved/epoch=2": "[]",
        "saved/epoch=3": "['latest']",
    }
    copy.deepcopy(second.callbacks)

    trainer = make_trainer(perfkit.StepProfiler(), logger=False)
    for path in ("best", "saved/epoch=1-step=2", "saved/epoch=1-step=2/epoch=1-step=2.ckpt"):
        assert torch.equal(
            trainer.predict(Scored(), DataLoader(INPUT, 5), ckpt_path=f"{uri}/{path}")[0], best(INPUT)
        )
    bare = train(mlflow_logger("bare"), epochs=1).logger.run_id
    for wrong, message in [
        (f"{uri}/other.ckpt", "no such checkpoint. Give one of these: last, best, saved/epoch=1"),
        (f"runs:/{bare}/best", "log_model=True.*mlruns/bare/"),
        (f"runs:/{'0' * 32}/best", "no such run"),
        (f"{uri}/../x", "not a run's checkpoint"),
    ]:
        with pytest.raises(PerfkitError, match=message):
            trainer.predict(Scored(), DataLoader(INPUT, 5), ckpt_path=wrong)
