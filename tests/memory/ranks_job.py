"""On two ranks, each strategy trains plainly and under a budget."""

import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from perfkit import ActivationCheckpointing
from tests.support.budgets import Task, assert_same_training, rows, stack, train


class Collective(Task):
    """Calls a block twice, and sums a dropped value over the ranks in the middle of the step."""

    def training_step(self, batch, batch_idx):
        x = self.model[:4](self.model[0](batch * (1 + self.global_rank)))
        shared = x.detach().tanh()
        dist.all_reduce(shared)
        return self.model[4:](x * shared).square().mean()


class Sharded(Task):
    def __init__(self):
        super().__init__(stack(lambda: stack(depth=3), depth=4))

    def configure_model(self):
        for unit in (*self.model, self.model):
            fully_shard(unit, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, batch_idx):
        return super().training_step(batch * (1 + self.global_rank), batch_idx)


class Sharding(ModelParallelStrategy):
    def __init__(self):
        super().__init__(data_parallel_size=2, tensor_parallel_size=1)


CASES = {
    "ddp": (Collective, DDPStrategy),
    "ddp finding unused parameters": (Collective, lambda: DDPStrategy(find_unused_parameters=True)),
    "fsdp2": (Sharded, Sharding),
}


def exact_cases():
    for name, (make, strategy) in CASES.items():
        plain, planned = (
            train(make, rows(5), callback, strategy=strategy(), devices=2, use_distributed_sampler=False)
            for callback in (None, ActivationCheckpointing(0.5))
        )
        assert_same_training(planned, plain)
        assert max(planned.activations[2:]) <= 0.5 * max(plain.activations), (
            planned.activations,
            plain.activations,
        )
        assert not torch.equal(
            *(state["model.0.0.weight" if "ddp" in name else "loss"] for state in plain.states[:2])
        )
    return len(CASES)
