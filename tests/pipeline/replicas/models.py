"""Steps that replicas must get right. Each is written as for DDP."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import get_world_size
from torch.utils.checkpoint import checkpoint
from torchmetrics import SumMetric

from tests.pipeline.models import Mlp


def world():
    return get_world_size() if dist.is_initialized() else 1


class Small(Mlp):
    samples, batch_size, depth = 22, 4, 3  # A replica's last batch has 3 samples.

    def configure_optimizers(self):  # Adam would hide a gradient's wrong scale.
        rate = 0.05 * self.trainer.world_size
        return torch.optim.SGD(self.parameters(), lr=rate, momentum=0.9, weight_decay=0.01)


class Logs(Small):
    def build(self):
        super().build()
        self.count = SumMetric()

    def loss(self, batch, batch_idx):
        loss = super().loss(batch, batch_idx)
        self.log("loss", loss, sync_dist=True, on_epoch=True)
        self.log("own", loss)
        self.log("labels", batch[1].sum().double(), sync_dist=True, reduce_fx="sum")
        return loss

    def validation_step(self, batch, batch_idx):
        self.count.update(len(batch[1]))
        self.log("count", self.count)
        self.log("val", F.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)


class ReducesInValidation(Small):
    def validation_step(self, batch, batch_idx):
        total = self(batch[0]).sum()
        dist.all_reduce(total)
        self.log("val", total / world())


class StartsApart(Small):
    def setup(self, stage):
        with torch.no_grad():
            self.head.bias += self.global_rank


class BuiltLate(Small):
    """DDP seeds anew before it builds the model and draws the noise."""

    def build(self):
        pass

    def configure_model(self):
        Small.build(self)
        self.total = SumMetric(dist_sync_on_step=True)

    def loss(self, batch, batch_idx):
        self.log("total", self.total(batch[1].sum()))
        return super().loss([batch[0] + torch.randn_like(batch[0]), batch[1]], batch_idx)


class Tied(Small):
    def build(self):
        super().build()
        self.blocks[2][0].weight = self.blocks[0][0].weight


class Normalised(Logs):
    def build(self):
        super().build()
        self.blocks[0].append(nn.BatchNorm1d(6))
        self.blocks[2].append(nn.BatchNorm1d(6))


class Branches(Small):
    """One replica uses a weight on some batches, and none ever uses another."""

    def build(self):
        super().build()
        self.gain, self.spare = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))

    def loss(self, batch, batch_idx):
        logits = self(batch[0])
        return F.cross_entropy(logits * self.gain if self.global_rank and batch_idx % 2 else logits, batch[1])


class CouplesLater(Small):
    """One replica's loss begins to couple samples, so it must run that batch again."""

    def loss(self, batch, batch_idx):
        logits = self(batch[0])
        coupled = (logits @ logits.T).square().mean() if self.global_rank and batch_idx else 0
        return F.cross_entropy(logits, batch[1]) + coupled


class Reentrant(Small):
    """A weight's gradient arrives twice in one backward."""

    def forward(self, x):
        x = self.blocks[1](self.blocks[0](x))
        for _ in range(2):
            x = checkpoint(self.blocks[2], x, use_reentrant=True)
        return self.head(x)


class Sparse(Small):
    def build(self):
        super().build()
        self.table = nn.Embedding(3, 6, sparse=True)

    def loss(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0] + self.table(batch[1])), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Counts(Small):
    """As DETR's loss does, before the model and after it."""

    def loss(self, batch, batch_idx):
        scored = (batch[1] > 0).double()
        count = scored.sum()
        if dist.is_initialized():
            dist.all_reduce(count)
        losses = F.cross_entropy(self(batch[0]), batch[1], reduction="none")
        scale = losses.detach().mean()
        if dist.is_initialized():
            dist.all_reduce(scale, async_op=True).wait()
        return (losses * scored).sum() / (count / world()).clamp(min=1) / (scale / world())


class Dice(Small):
    def loss(self, batch, batch_idx):
        guess, truth = self(batch[0]).softmax(1), F.one_hot(batch[1], 3)
        sums = torch.stack([(guess * truth).sum(0), (guess + truth).sum(0)])
        if dist.is_initialized():
            sums = torch.distributed.nn.functional.all_reduce(sums) / world()
        return 1 - (2 * sums[0] / (sums[1] + 1)).mean()


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, own):
        parts = [torch.zeros_like(own) for _ in range(world())]
        dist.all_gather(parts, own)
        return tuple(parts)

    @staticmethod
    def backward(ctx, *gradients):
        gradients = torch.stack(gradients)
        dist.all_reduce(gradients)
        return gradients[dist.get_rank()]


class Contrastive(Small):
    def gathered(self, own):
        return torch.cat(_Gather.apply(own))

    def loss(self, batch, batch_idx):
        own = self(batch[0])
        everyones = self.gathered(own) if dist.is_initialized() else own
        return F.cross_entropy(own @ everyones.T, torch.arange(len(own)) + len(own) * self.global_rank)


class GathersByLightning(Contrastive):
    def gathered(self, own):
        return self.all_gather(own, sync_grads=True).flatten(0, 1)


class GathersWithoutGradient(Contrastive):
    def gathered(self, own):
        parts = [torch.empty_like(own) for _ in range(world())]
        dist.all_gather(parts, own)
        parts[dist.get_rank()] = own
        return torch.cat(parts)


class _Centre(nn.Linear):
    def forward(self, x):
        mean = x.mean(0)
        if dist.is_initialized():
            mean = torch.distributed.nn.functional.all_reduce(mean) / world()
        return super().forward(x - mean)


class ReducesInALayer(Small):
    def build(self):
        super().build()
        self.blocks[0][0] = _Centre(6, 6)


class CountsAndCouples(Counts):
    """One replica gives a batch up, while the other waits for it in a collective."""

    def forward(self, x):
        logits = super().forward(x)
        return logits + logits.std() if self.global_rank and self.trainer.global_step else logits


class OneReduces(Small):
    def loss(self, batch, batch_idx):
        loss = super().loss(batch, batch_idx)
        if self.global_rank and batch_idx:
            dist.all_reduce(loss.detach().clone())
        return loss


class StoresSize(Counts):
    def setup(self, stage):
        self.head.world_size = self.trainer.world_size


class OneFails(Small):
    def loss(self, batch, batch_idx):
        if self.global_rank and batch_idx == 2:
            raise ValueError("a bad sample")
        return super().loss(batch, batch_idx)


class Numbered(Small):
    """Its samples carry their numbers, which it notes."""

    def build(self):
        super().build()
        self.count, self.trained, self.validated = SumMetric(), [], []

    def data(self):
        return [(*sample, number) for number, sample in enumerate(super().data())]

    def configure_optimizers(self):
        self.steps = self.trainer.estimated_stepping_batches  # It sets the loaders up.
        return super().configure_optimizers()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trained += batch[2].tolist()

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.validated += batch[2].tolist()

    def validation_step(self, batch, batch_idx):
        self(batch[0])
        self.count.update(len(batch[2]))
        self.log("count", self.count)
