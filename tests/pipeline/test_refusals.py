"""What a pipeline cannot run is refused on every rank, by name, with the model whole and unchanged."""

import itertools
import json
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import perfkit
import perfkit.lightning
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.microbatch.slicing import CannotSlice, sliced, split_by
from perfkit.pipeline import checkpoints
from tests.pipeline.models import Mlp
from tests.pipeline.support import Launch, assert_close, fit, make, refusal

launch = Launch(2)


class WaitsLater(Mlp):
    def loss(self, batch, batch_idx):
        loss = super().loss(batch, batch_idx)
        if batch_idx:
            dist.irecv(torch.ones(1))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


class ReadsLater(WaitsLater):
    def loss(self, batch, batch_idx):
        loss = Mlp.loss(self, batch, batch_idx)
        return loss + self.blocks[0][0].weight.sum() if batch_idx else loss


class ReadsInAHook(Mlp):
    def on_train_batch_start(self, batch, batch_idx):
        sum(parameter.norm() for parameter in self.parameters())


class NormalisesTwice(Mlp):
    def build(self):
        super().build()
        self.norm = nn.BatchNorm1d(6)

    def forward(self, x):
        return self.head(self.blocks[2:](self.norm(self.blocks[:2](self.norm(x)))))


class Stashing(nn.Linear):
    def forward(self, x):
        self.penalty = super().forward(x).square().mean()
        return x


class SideChannel(Mlp):
    def build(self):
        super().build()
        self.blocks[1] = Stashing(6, 6)

    def loss(self, batch, batch_idx):
        return super().loss(batch, batch_idx) + self.blocks[1].penalty


class OneRegion(Mlp):
    def forward(self, x):
        return self.head(checkpoint(self.blocks, x, use_reentrant=False))


class GradientPenalty(Mlp):
    def loss(self, batch, batch_idx):
        x = batch[0].requires_grad_()
        return torch.autograd.grad(self(x).sum(), x, create_graph=True)[0].square().mean()


CALLS = itertools.count()


class CountsInAGlobal(Mlp):
    def loss(self, batch, batch_idx):
        return super().loss(batch, batch_idx) * (1 + next(CALLS))


class Manual(Mlp):
    def build(self):
        super().build()
        self.automatic_optimization = False


class SecondOrder(Mlp):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


CUT = ["blocks.2"]
ALL_CUTS = "These cuts would work: 'blocks.1', 'blocks.2', 'blocks.3', 'head'."
REFUSED = {
    "typo": (Mlp, ["block.2"], {}, "has no module 'block.2'. The nearest are 'blocks.2'"),
    "count": (Mlp, ["blocks.1", "blocks.2"], {}, "makes 3 stages, which 2 ranks cannot share"),
    "first": (Mlp, ["blocks.0"], {}, f"stage 0 would be empty. {ALL_CUTS}"),
    "order": (Mlp, ["blocks.1", "head", "blocks.2"], {}, "cannot begin at 'blocks.2': it does not run after"),
    "later-collective": (WaitsLater, CUT, {}, "a collective (torch.distributed.irecv)"),
    "later-read": (ReadsLater, CUT, {}, "reads blocks.0.0.weight in a stage that does not hold it"),
    "hook": (ReadsInAHook, CUT, {}, ".0.weight is held by another rank"),
    "statistics": (
        NormalisesTwice,
        ["blocks.1"],
        {},
        "both sides of the cut. These cuts would work: 'blocks.2',",
    ),
    "side-channel": (SideChannel, CUT, {}, "can cross a cut. These cuts would work: 'blocks.1'."),
    "region": (OneRegion, CUT, {}, "region of torch.utils.checkpoint. These cuts would work: 'head'."),
    "penalty": (GradientPenalty, CUT, {}, "as for a gradient penalty"),
    "unrepeatable": (CountsInAGlobal, CUT, {}, "Two dry runs of training_step on one batch gave different"),
    "manual": (Manual, CUT, {}, "automatic_optimization=False"),
    "lbfgs": (SecondOrder, CUT, {}, "LBFGS needs all the weights"),
}


def refused(name):
    kind, split, options, _ = REFUSED[name]
    model, loader = make(kind)
    before = {key: value.clone() for key, value in model.double().state_dict().items()}
    message = refusal(fit, model, loader, perfkit.PipelineStrategy(split, timeout=60), **options)
    assert_close(model.state_dict(), before, 0)
    return message


for name in REFUSED:
    launch.add(name, refused, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused(name):
    for message in launch[name]:
        assert REFUSED[name][-1] in message


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"split": "blocks.2"}, "give split=['blocks.2']"),
        ({"split": [2]}, "is not a split"),
        ({"split": {"head": 1}}, "is not a split"),
        ({"split": ["head", " head"]}, "lists 'head' twice"),
        ({"split": "missing.json"}, "cannot be read"),
        (
            {
                "split": PlacementPlan(
                    model="M", devices=list("abc"), placement={"a": 0, "b": 1, "c": 2, "d": 1}
                )
            },
            "in turn",
        ),
        ({"microbatches": 0}, "is not a count"),
        ({"microbatches": True}, "is not a count"),
        ({"schedule": "dualpipe"}, "Give one of 'gpipe', '1f1b', 'interleaved', 'zero-bubble'"),
        ({"split_batch": 2}, "is not a function"),
        ({"timeout": timedelta(0)}, "is not a length of time"),
    ],
)
def test_bad_arguments(arguments, cause):
    assert cause in refusal(perfkit.PipelineStrategy, **arguments)


def test_arguments_as_people_type_them():
    plan = PlacementPlan(model="M", devices=["a", "b"], placement={"": 0, "x": 0, "y": 1, "z": 1})
    request = perfkit.lightning.PipelineStrategy(
        plan, schedule=" Zero_Bubble", timeout=timedelta(minutes=1)
    )._request
    assert (request.split, request.schedule, request.timeout.seconds) == (("y",), "zero-bubble", 60)
    assert perfkit.PipelineStrategy(" AUTO ", schedule="1F1B")._request.split is None


def test_slicing_keeps_a_batchs_structure():
    batch = {"x": (torch.arange(5), torch.tensor(7)), "names": list("abcde"), "task": "qa", "mask": None}
    first, second = sliced(batch, 5, 2)
    assert (first.samples, second.samples) == (3, 2)
    assert second.batch["x"][0].tolist() == [3, 4] and second.batch["x"][1] == 7
    assert [second.batch[key] for key in ("names", "task", "mask")] == [["d", "e"], "qa", None]
    with pytest.raises(CannotSlice, match="holds a SimpleNamespace"):
        sliced([torch.ones(5), SimpleNamespace()], 5, 2)


def test_split_batchs_pieces_are_weighted_by_samples_or_refused():
    def samples(pieces, batch, stated):
        return [piece.samples for piece in split_by(lambda *_: pieces, batch, 4, stated)]

    graphs = [{"nodes": torch.ones(n, 2), "y": torch.ones(count)} for n, count in ((20, 2), (11, 3))]
    whole = {"nodes": torch.ones(31, 2), "y": torch.ones(5)}
    assert samples(graphs, whole, 5) == samples(graphs, whole, 8) == [2, 3]
    assert "Return pairs" in refusal(samples, graphs, whole, None)
    assert samples([(graphs[0], 2), (graphs[1], 3)], whole, None) == [2, 3]
    images = [torch.ones(3, side, side) for side in (4, 5, 6)]
    assert samples([(images[:2], ["a", "b"]), (images[2:], ["c"])], (images, list("abc")), 3) == [2, 1]
    assert "returned 6 parts" in refusal(samples, graphs * 3, whole, 5)


def test_the_first_format_of_a_checkpoints_note_opens_and_a_newer_one_is_passed_over():
    sample = json.loads((Path(__file__).parents[1] / "samples" / "pipeline-note-v1.json").read_text())
    assert checkpoints.split_in(sample) == (("blocks.2",), None)
    assert checkpoints.split_in({"perfkit_pipeline": {"version": 2}}) is None
