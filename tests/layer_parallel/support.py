"""Trains on real ranks, and beside that plainly, on the same global batches."""

import functools
import logging
import os
import random
import traceback
import warnings
from dataclasses import dataclass

import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F

import perfkit
from perfkit.formats.parallel_plan import SPLITS, ParallelPlan, PlannedLayer, Split
from tests.layer_parallel.models import CLASSES, IMAGE
from tests.support.ranks import on_ranks

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
QUIET |= {"enable_model_summary": False, "num_sanity_val_steps": 0, "use_distributed_sampler": False}


class Task(pl.LightningModule):
    def __init__(self, net, optimizer=None):
        super().__init__()
        self.net, self.make_optimizer, self.held = net, optimizer, {}

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def on_train_batch_end(self, *_):
        """How many numbers of each weight this rank really holds."""
        named = self.named_parameters()
        self.held = {name: p.untyped_storage().nbytes() // p.element_size() for name, p in named}

    def configure_optimizers(self):
        return (self.make_optimizer or with_momentum)(self.parameters())


def with_momentum(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)


def build(make, seed=0):
    torch.manual_seed(seed)
    made = make()
    return (made if isinstance(made, pl.LightningModule) else Task(made)).double()


def batches(rows, shape=IMAGE, dtype=torch.float64):
    """For each step, each rank's batch. `rows` has each step's sizes."""
    source = torch.Generator().manual_seed(1)

    def batch(count):
        inputs = torch.randn(count, *shape, generator=source, dtype=dtype)
        return inputs, torch.randint(CLASSES, (count,), generator=source)

    return [[batch(count) for count in step] for step in rows]


def usual_batches(shape=IMAGE, dtype=torch.float64, steps=3):
    """The last is smaller, as an epoch's is."""
    world = int(os.environ["WORLD_SIZE"])
    return batches([[3] * world] * (steps - 1) + [[2] * world], shape, dtype)


def joined(data):
    return [tuple(torch.cat(parts) for parts in zip(*step, strict=True)) for step in data]


def own(data):
    return loader([step[int(os.environ["RANK"])] for step in data])


def loader(items):
    return torch.utils.data.DataLoader(items, batch_size=None)


def split_trainer(plan, **options):
    options = QUIET | {"max_epochs": 1, "precision": "64-true", "accelerator": "cpu"} | options
    strategy = perfkit.LayerParallelStrategy(plan)
    return pl.Trainer(devices=int(os.environ["WORLD_SIZE"]), strategy=strategy, **options)


def plain_trainer(**options):
    options = QUIET | {"max_epochs": 1, "precision": "64-true", "accelerator": "cpu"} | options
    return pl.Trainer(devices=1, **options)


def state_of(model):
    gradients = {f"{name}.grad": p.grad for name, p in model.named_parameters() if p.grad is not None}
    return model.state_dict() | gradients


def difference(ours, theirs):
    """The largest relative one of any tensor. A gradient that is zero but for rounding counts as zero."""
    assert ours.keys() == theirs.keys()
    pairs = ((ours[name].to_dense().double(), theirs[name].to_dense().double()) for name in ours)
    return float(torch.stack([(a - b).norm() / b.norm().clamp(min=1e-4) for a, b in pairs]).max())


@dataclass
class Outcome:
    difference: float
    held: dict  # each weight's share on this rank, in the last step
    plan: ParallelPlan
    warnings: str


def _plain(make, dtype, data, **options):
    model = build(make).to(dtype)
    plain_trainer(**options).fit(model, loader(joined(data)))
    return model


@functools.cache
def _usual_plain(make, dtype, steps):
    return _plain(make, dtype, usual_batches(dtype=dtype, steps=steps))


def compare(make, plan, data=None, dtype=torch.float64, steps=3, **options):
    """Each rank starts from other weights, and must get rank 0's."""
    is_usual, data = not (data or options), data or usual_batches(dtype=dtype, steps=steps)
    model = build(make, int(os.environ["RANK"])).to(dtype)
    fresh = options.pop("fresh_options", dict)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", perfkit.errors.PerfkitWarning)
        trainer = split_trainer(plan, **options, **fresh())
        trainer.fit(model, own(data))
    plain = _usual_plain(make, dtype, steps) if is_usual else _plain(make, dtype, data, **options, **fresh())
    held = {name: count / plain.held[name] for name, count in model.held.items()}
    said = "\n".join(str(w.message) for w in caught if w.category is perfkit.errors.PerfkitWarning)
    return Outcome(difference(state_of(model), state_of(plain)), held, trainer.strategy.plan, said)


def refusal(action):
    try:
        action()
    except perfkit.PerfkitError as error:
        return str(error)
    return "not refused"


def plan_of(splits):
    layers = [
        PlannedLayer(module=m, op=op, call=call, split=split) for (m, op, call), split in splits.items()
    ]
    return ParallelPlan(model="Task", devices=int(os.environ["WORLD_SIZE"]), layers=layers)


def random_plan(keys, seed):
    """Any split, over any aligned power-of-two share of the ranks."""
    chance, world, splits = random.Random(seed), dist.get_world_size(), {}
    for key in keys:
        count = chance.choice([size for size in (1, 2, 2, 4, 4) if size <= world])
        ways = [by for by in SPLITS[1:] if key[1] != "linear" or by not in ("height", "width")]
        by = chance.choice(ways) if count > 1 else "single"
        splits[key] = Split(by=by, devices=count, first=count * chance.randrange(world // count))
    return plan_of(splits)


def _run_all(cases):
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    os.environ["PERFKIT_CACHE"] = os.path.abspath("cache")
    results = {}
    for name, (function, *arguments) in cases.items():
        try:
            results[name] = function(*arguments)
        except Exception:
            raise AssertionError(f"{name}: {traceback.format_exc()}") from None
    return results


def run_cases(count, cases, folder):
    """One launch for all. For each case, each rank's result."""
    before = os.getcwd()
    os.chdir(folder)
    try:
        results = on_ranks(count, _run_all, cases)
    finally:
        os.chdir(before)
    return {name: [of_rank[name] for of_rank in results] for name in cases}
