"""The manual's samples run, its command lines parse, and it names everything that is public."""

import functools
import re
import shlex
import shutil
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import typer

import perfkit
from perfkit import plans
from perfkit.cli import build_app
from perfkit.core import devices
from tests.support.budgets import Task, loader, rows
from tests.support.readers import SAMPLES
from tests.support.tracking import REPOSITORY, ready_store
from tests.surface.describe import PINNED

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def text_of(name):
    return (REPOSITORY / "docs" / name).read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda it: it.stem)
def test_the_python_samples_run(page, monkeypatch):
    """A trainer that a sample only builds is fitted too, unless it needs ranks or GPUs."""
    ready_store()
    shutil.copy(SAMPLES / "parallel-plan-v1.json", "plan.json")
    monkeypatch.setattr(plans, "download", lambda uri: (SAMPLES / "placement-plan-v1.json").read_bytes())
    monkeypatch.setattr(devices, "_count", lambda kind: {"cpu": 1, "cuda": 2}.get(kind, 0))
    names = {"perfkit": perfkit, "torch": torch, "nn": torch.nn, "model": Task(), "loader": loader(rows(8))}
    names["Trainer"] = functools.partial(
        pl.Trainer, accelerator="cpu", max_epochs=1, enable_progress_bar=False
    )
    for sample in blocks(page, "python"):
        exec(compile(sample, str(page), "exec"), names)
        trainer = names.pop("trainer", None)
        if (
            trainer
            and not trainer.global_step
            and type(trainer.strategy) is pl.strategies.SingleDeviceStrategy
        ):
            trainer.fit(names["model"], names["loader"])
            assert trainer.global_step == 8


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}


def test_the_command_lines_parse():
    commands = typer.main.get_command(build_app()).commands
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    calls = [
        shlex.split(line.replace("<run id>", "0"), comments=True)
        for line in lines
        if line.startswith("perfkit ")
    ]
    assert calls
    for _, name, *arguments in calls:
        commands[name].make_context(name, arguments)


def test_the_yaml_sample_builds_a_trainer(monkeypatch):
    from pytorch_lightning.cli import LightningCLI

    class Model(Task):
        def __init__(self):
            super().__init__()

    (sample,) = blocks(REPOSITORY / "docs/api.md", "yaml")
    Path("config.yaml").write_text(sample)
    monkeypatch.setattr("sys.argv", ["train"])
    trainer = LightningCLI(
        Model, args=["-c", "config.yaml"], run=False, seed_everything_default=False
    ).trainer
    assert trainer.logger.name == "resnet"
    assert any(isinstance(callback, perfkit.ActivationCheckpointing) for callback in trainer.callbacks)


def test_every_public_name_argument_flag_and_key_is_in_the_manual():
    api, commands = text_of("api.md"), text_of("commands.md")
    manual, missing = "".join(page.read_text("utf-8") for page in PAGES), []
    for line in PINNED.read_text().splitlines():
        if line.startswith("perfkit "):
            _, command, flag, *_ = line.split()
            (row,) = re.findall(rf"^\| `perfkit {command}\b.*", commands, re.MULTILINE)
            wanted, page = [flag] if flag.startswith("--") else [], row
        elif "/" in line:
            wanted, page = [line.rpartition("/")[2]], manual
        else:
            wanted, page = re.findall(r"^\w+|\w+(?==)", line) if "Error" not in line else [], api
        missing += [f"{word} of {line}" for word in wanted if word not in page]
    assert not missing
