"""Training steps whose result on a batch is not the mean of their results on its parts."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

from tests.pipeline.models import Task

WIDTH, LENGTH, CLASSES = 6, 5, 4
CUT = ["blocks.2"]


class Tokens(Task):
    """Padded sequences. The first two samples of each batch have nothing to score."""

    samples, batch_size, is_joined = 24, 8, False

    def block(self):
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())

    def build(self):
        self.blocks = nn.Sequential(*(self.block() for _ in range(4)))
        self.head = nn.Linear(WIDTH, CLASSES)

    def data(self):
        def sample(length):
            labels = torch.randint(CLASSES, (LENGTH,)).where(torch.arange(LENGTH) < length, -100)
            return torch.randn(LENGTH, WIDTH, dtype=torch.float64), labels

        return [sample(int(torch.randint(1, LENGTH + 1, ()))) for _ in range(self.samples)]

    def on_before_batch_transfer(self, batch, dataloader_idx):
        batch[1][:2] = -100
        return batch

    def forward(self, x):
        return self.head(self.blocks(x))

    def each(self, logits, y):
        return F.cross_entropy(logits.transpose(1, 2), y, reduction="none")

    def score(self, logits, y):
        return F.cross_entropy(logits.flatten(0, 1), y.flatten())

    def loss(self, batch, batch_idx):
        return self.score(self(batch[0]), batch[1])


def scored_by(score, is_joined=False):
    return type("Scored", (Tokens,), {"score": score, "is_joined": is_joined})


class MaskedMean(Tokens):
    def score(self, logits, y):
        mask = y >= 0
        return (self.each(logits, y) * mask).sum() / mask.sum().clamp(min=1)


class Unclamped(Tokens):
    """It is NaN on a micro-batch with nothing to score."""

    def score(self, logits, y):
        return self.each(logits, y).sum() / (y >= 0).sum()


class Selected(Tokens):
    def score(self, logits, y):
        return F.cross_entropy(logits[y >= 0], y[y >= 0]) + logits[y > 0].square().mean()


class ClassWeights(Tokens):
    def build(self):
        super().build()
        self.criterion = nn.CrossEntropyLoss(torch.tensor([0.2, 1.0, 3.0, 7.0]), label_smoothing=0.1)

    def score(self, logits, y):
        return self.criterion(logits.transpose(1, 2), y)


class Sum(Tokens):
    def score(self, logits, y):
        return F.cross_entropy(logits.flatten(0, 1), y.flatten(), reduction="sum") * 0.1


class OverLength(Tokens):
    def score(self, logits, y):
        return self.each(logits, y).sum() / len(y)


class EachOverLength(Tokens):
    is_joined = True

    def score(self, logits, y):
        return (self.each(logits, y) / len(y)).sum()


class SeveralTerms(Tokens):
    """One of them is from the first stage."""

    def loss(self, batch, batch_idx):
        x, y = batch
        early = self.blocks[0](x)
        loss = early.square().mean() * 0.3
        for block in self.blocks[1:]:
            early = block(early)
        logits = self.head(early)
        loss += self.score(logits, y)
        return loss + (logits.logsumexp(-1).square() * (y == 1)).sum() / (y == 1).sum().clamp(min=1)


class OnlyIfAny(Tokens):
    is_joined = True

    def score(self, logits, y):
        loss = logits.square().mean()
        return loss + super().score(logits, y) if (y >= 0).any() else loss


class CountsPredictions(Tokens):
    is_joined = True

    def score(self, logits, y):
        is_wrong = logits.argmax(-1) != y
        return (self.each(logits, y) * is_wrong).sum() / is_wrong.sum()


class Contrastive(Tokens):
    is_joined = True

    def build(self):
        super().build()
        self.scale = nn.Parameter(torch.tensor(1.0))

    def loss(self, batch, batch_idx):
        first, second = F.normalize(self(batch[0]), dim=-1)[:, :2].unbind(1)
        return F.cross_entropy(self.scale.exp() * first @ second.T, torch.arange(len(first)))


class TwoViewsAtOnce(Tokens):
    is_joined = True

    def loss(self, batch, batch_idx):
        first, second = self(torch.cat([batch[0][:, 0], batch[0][:, 1]])).chunk(2)
        similarity = first @ second.T
        similarity.fill_diagonal_(0.5)
        return similarity.logsumexp(1).mean()


class Clip(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, first, second):
        return F.cross_entropy(self.scale * first @ second.T, torch.arange(len(first)))


class LossWithWeights(Tokens):
    is_joined = True

    def build(self):
        super().build()
        self.criterion = Clip()

    def score(self, logits, y):
        return self.criterion(logits[:, 0], logits[:, 1])


class Dice(Tokens):
    is_joined = True

    def score(self, logits, y):
        found, wanted = logits[..., 0].sigmoid(), y == 0
        return 1 - (2 * (found * wanted).sum() + 1) / (found.sum() + wanted.sum() + 1)


class BranchesOnTheLoss(Tokens):
    is_joined = True

    def score(self, logits, y):
        loss = super().score(logits, y)
        return loss / loss.item()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -0.5 * gradient


class CustomFunction(Tokens):
    def forward(self, x):
        return self.head(Reverse.apply(self.blocks(x)))


class WritesState(Tokens):
    is_joined = True

    def build(self):
        super().build()
        self.register_buffer("centre", torch.zeros(CLASSES))
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))
        self.calls, self.seen = 0, []

    def score(self, logits, y):
        self.calls += 1
        self.steps += 1
        self.seen.append(logits.detach())
        self.centre.mul_(0.9).add_(logits.detach().mean((0, 1)), alpha=0.1)
        earlier = self.seen[max(0, self.calls - 2)].mean()
        return super().score(logits - self.centre * self.calls, y) + earlier * logits.mean()


class Counts(Tokens):
    def build(self):
        super().build()
        self.register_buffer("average", torch.zeros(()))
        self.calls = 0
        self.blocks[1][0] = nn.utils.spectral_norm(self.blocks[1][0])

    def loss(self, batch, batch_idx):
        self.calls += 1
        loss = self.score(self(batch[0] * self.calls**0.1), batch[1])
        self.average.lerp_(loss.detach(), 0.5)
        return loss


class Logs(Tokens):
    def build(self):
        super().build()
        self.accuracy = torchmetrics.Accuracy(
            "multiclass", num_classes=CLASSES, ignore_index=-100, average="macro"
        )

    def loss(self, batch, batch_idx):
        logits = self(batch[0])
        loss = self.score(logits, batch[1])
        self.accuracy(logits.flatten(0, 1), batch[1].flatten())
        self.log_dict({"perplexity": loss.exp(), "spread": logits.std(), "rows": float(len(logits))})
        self.log("accuracy", self.accuracy)
        self.log("bias", self.blocks[0][0].bias[0])
        return {"loss": loss, "predictions": logits.argmax(-1)}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("returned", (outputs["predictions"] == batch[1]).double().sum())


class Penalty(Tokens):
    def loss(self, batch, batch_idx):
        return super().loss(batch, batch_idx) + 0.01 * sum(
            weight.square().sum() for weight in self.parameters()
        )


class Mixup(Tokens):
    is_joined = True

    def loss(self, batch, batch_idx):
        x, y = batch
        ratio, order = np.random.beta(2, 2), torch.randperm(len(x))
        logits = self(ratio * x + (1 - ratio) * x[order])
        return ratio * self.score(logits, y) + (1 - ratio) * self.score(logits, y[order])


class MixupFirst(Tokens):
    def loss(self, batch, batch_idx):
        x, y = batch
        ratio, other = torch.distributions.Beta(2.0, 2.0).sample().item(), y.roll(1, 0)
        logits = self((x - x.mean(0)).lerp(x.roll(1, 0), ratio))
        return (1 - ratio) * self.score(logits, y) + ratio * self.score(logits, other)


class Noise(Tokens):
    def loss(self, batch, batch_idx):
        hidden = self.blocks[0](batch[0] + torch.randn_like(batch[0]))
        noise = torch.randn_like(hidden) * torch.rand(len(hidden), 1, 1)
        return F.mse_loss(self.blocks[3](self.blocks[2](self.blocks[1](hidden + noise))), noise)


class SecondBatch(Tokens):
    def on_train_start(self):
        extra = torch.linspace(-1, 1, 12 * LENGTH * WIDTH, dtype=torch.float64).view(12, LENGTH, WIDTH).sin()
        self.unlabelled = itertools.chain.from_iterable(DataLoader(extra, 3, shuffle=True) for _ in range(9))

    def loss(self, batch, batch_idx):
        other = next(self.unlabelled)
        return super().loss(batch, batch_idx) + self.head(other).softmax(-1).square().mean()


class LateTerm(Tokens):
    def score(self, logits, y):
        loss = super().score(logits, y)
        return loss + logits[y > 0].square().mean() if self.trainer.fit_loop.total_batch_idx > 2 else loss


class LateCoupling(Tokens):
    is_joined = True

    def score(self, logits, y):
        loss = super().score(logits, y)
        return loss + logits.var(0).mean() if self.trainer.fit_loop.total_batch_idx > 2 else loss


class Teacher(Tokens):
    def build(self):
        super().build()
        self.teacher = nn.Linear(WIDTH, CLASSES).requires_grad_(False)

    def loss(self, batch, batch_idx):
        hidden = self.blocks(batch[0])
        with torch.no_grad():
            for own, followed in zip(self.teacher.parameters(), self.head.parameters(), strict=True):
                own.data.mul_(0.8).add_(followed.data, alpha=0.2)
            wanted = self.teacher(hidden)
        return F.mse_loss(self.head(hidden), wanted)


EXACT = [
    *(Tokens, MaskedMean, Unclamped, Selected, ClassWeights, Sum, OverLength, EachOverLength, SeveralTerms),
    *(OnlyIfAny, CountsPredictions, Contrastive, TwoViewsAtOnce, LossWithWeights, Dice, BranchesOnTheLoss),
    *(CustomFunction, WritesState, Counts, Logs, Penalty, Mixup, MixupFirst, Noise, SecondBatch, LateTerm),
    *(LateCoupling, Teacher),
]


# Samples meet inside these models.


class BatchNorm(Tokens):
    cause = "batch norm"

    def block(self):
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(LENGTH), nn.Tanh())


class Masking(nn.Linear):
    def forward(self, x):
        return super().forward(x) * self.mask[: len(x)]


class StoredMask(Tokens):
    cause = "mask"

    def block(self):
        return Masking(WIDTH, WIDTH)

    def on_train_batch_start(self, batch, batch_idx):
        for block in self.blocks:
            block.mask = (batch[1] >= 0)[..., None]


class StoredWholeMask(StoredMask):
    cause = "fails on a part"

    def loss(self, batch, batch_idx):
        return self.score(self(batch[0] * self.blocks[0].mask), batch[1])


class Router(nn.Linear):
    def forward(self, x):
        gates = super().forward(x).softmax(-1)
        self.balance = gates.mean((0, 1)).square().sum()
        return gates + x


class RouterStatistics(Tokens):
    cause = "router"

    def block(self):
        return Router(WIDTH, WIDTH)

    def loss(self, batch, batch_idx):
        return super().loss(batch, batch_idx) + self.blocks[-1].balance


class Inject(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + 0.3 / len(gradient)


class Injecting(nn.Linear):
    def forward(self, x):
        return Inject.apply(super().forward(x))


class InjectedGradient(Tokens):
    cause = "injects a gradient"

    def block(self):
        return Injecting(WIDTH, WIDTH)


class Centring(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        x = super().forward(x)
        return x - self.gate * x.mean(0)


class StartsFromZero(Tokens):
    cause = "statistic over the samples"

    def block(self):
        return Centring()


class ThawsBatchNorm(BatchNorm):
    def on_train_batch_start(self, batch, batch_idx):
        self.blocks.train(self.trainer.fit_loop.total_batch_idx > 2)


INSIDE = [
    BatchNorm,
    StoredMask,
    StoredWholeMask,
    RouterStatistics,
    InjectedGradient,
    StartsFromZero,
    ThawsBatchNorm,
]
