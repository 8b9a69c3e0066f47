import dataclasses

import pytest
import torch
from torch.utils.data import DataLoader

from perfkit import PerfkitError, StepProfiler
from perfkit.errors import PerfkitWarning
from tests.support.profiling import Regression, fit, loader


class AnyBatch(Regression):
    def __init__(self, *logged_sizes):
        super().__init__()
        self.logged_sizes = logged_sizes

    def training_step(self, batch, batch_idx):
        for size in self.logged_sizes:
            self.log(f"weighted_by_{size}", 1.0, batch_size=size)
        return self.net[0].weight.sum()


@dataclasses.dataclass
class Pair:
    x: torch.Tensor
    names: list


def repeated(batch):
    return DataLoader(range(2), batch_size=None, collate_fn=lambda _: batch)


def samples(data, *logged_sizes, **options):
    profiler = StepProfiler(**options)
    logger = fit(profiler, model=AnyBatch(*logged_sizes), data=data).logger
    assert ("throughput/samples_per_s" in logger.points) == ("summary/samples" in profiler.summary)
    return profiler.summary.get("summary/samples"), logger.params.get("batch_size")


def test_the_function_comes_first_then_self_log_then_the_batch():
    data = repeated(
        {"x": torch.ones(3, 4), "more": [Pair(torch.ones(3), ["a", "b", "c"])], "t": torch.ones(())}
    )
    assert samples(data, 5, batch_size_fn=lambda batch: 7) == (14, 7)
    assert samples(data, 5) == (10, 5)
    assert samples(data) == (6, 3)
    assert samples(data, 5, 6) == (6, 3)
    assert samples(loader(10)) == (10, 4)


@pytest.mark.parametrize(
    "data",
    [
        repeated((torch.ones(3, 4), torch.ones(5))),
        repeated(object()),
        DataLoader([torch.ones(9)] * 8, batch_size=4, collate_fn=lambda rows: torch.stack(rows, dim=1)),
        {"labelled": loader(8), "unlabelled": loader(8)},
    ],
    ids=["sizes differ", "no tensor", "time first", "two loaders"],
)
def test_a_doubtful_batch_leaves_throughput_out_and_says_so_once(data):
    with pytest.warns(PerfkitWarning, match="batch_size_fn") as caught:
        assert samples(data) == (None, None)
    assert sum(warning.category is PerfkitWarning for warning in caught) == 1


@pytest.mark.parametrize("function", [lambda batch: batch["missing"], lambda batch: 2.5, lambda batch: None])
def test_a_faulty_function_costs_only_the_throughput(function):
    with pytest.warns(PerfkitWarning, match="batch_size_fn failed"):
        assert samples(loader(8), batch_size_fn=function)[0] is None


def test_tokens_a_second():
    logger = fit(StepProfiler(length_fn=lambda batch: batch[0].numel())).logger
    per_sample = logger.values("throughput/samples_per_s")
    assert logger.values("throughput/tokens_per_s") == pytest.approx([4 * rate for rate in per_sample])


@pytest.mark.parametrize("options", [{"log_every": 0}, {"log_every": 1.5}, {"batch_size_fn": 32}])
def test_bad_arguments_are_refused(options):
    with pytest.raises(PerfkitError, match=next(iter(options))):
        StepProfiler(**options)
