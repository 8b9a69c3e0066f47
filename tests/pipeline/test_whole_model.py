"""Hooks, optimizers and the loss scale act on the whole model, although each rank holds a part."""

import copy
import io
import math
from unittest import mock

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.utilities import grad_norm
from torch.utils.data import DataLoader

import perfkit
from perfkit.distributed.group import Group
from tests.pipeline.models import Mlp
from tests.pipeline.support import Launch, assert_close, assert_matches, fit, make, refusal

pytestmark = pytest.mark.slow
launch = Launch(2)


def strategy():
    return perfkit.PipelineStrategy(["blocks.2"], microbatches=2, timeout=20)


class Small(Mlp):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)

    def gradients(self):
        return [p.grad for p in self.parameters() if p.grad is not None]


class LogsNorms(Small):
    def on_before_optimizer_step(self, optimizer):
        self.log_dict(grad_norm(self, 2))
        self.log("ratio", sum(p.grad.abs().max() / p.norm() for p in self.parameters()).detach())


class ClipsByHand(Small):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        total = sum((gradient**2).sum() for gradient in self.gradients()).sqrt()
        for p in self.parameters():
            p.grad = p.grad * (0.05 / total) if p.dim() > 1 else p.grad.div_(20 * total)


class ClipsAsUsual(Small):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.clip_gradients(optimizer, 0.05, "norm")
        self.log("norm", torch.nn.utils.clip_grad_norm_(self.parameters(), 0.04, math.inf))


class SkipsOverflows(Small):
    def on_after_backward(self):
        if self.global_step == 1:
            self.head.weight.grad[0, 0] = math.inf
        if not all(torch.isfinite(gradient).all() for gradient in self.gradients()):
            self.zero_grad()


class SkipsInOptimizerStep(Small):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer_closure()
        self.log("norm", norm := torch.cat([gradient.flatten() for gradient in self.gradients()]).norm())
        optimizer.param_groups[0]["lr"] = 0.01 / norm.item()
        optimizer.step()


class BeginsLate(Small):
    def on_after_backward(self):
        if self.global_step >= 2:
            total = torch.stack(torch._foreach_norm(self.gradients())).norm()
            torch._foreach_div_(self.gradients(), total)
            for gradient in self.gradients():
                gradient.add_(torch.randn_like(gradient), alpha=0.01)


class LogsOnRank0(Small):
    def on_before_optimizer_step(self, optimizer):
        if self.trainer.is_global_zero:
            torch.save(self.head.weight.grad, file := io.BytesIO())
            saved = torch.load(io.BytesIO(file.getvalue()))
            self.figure = saved.sum() + sum(p.grad.norm() * p.data.norm() for p in self.parameters())
        self.trainer.strategy.barrier()
        total = sum(gradient.norm() for gradient in self.gradients())
        for gradient in self.gradients():
            gradient.div_(total)
        self.log("figure", self.trainer.strategy.broadcast(getattr(self, "figure", None)))


class Tied(ClipsByHand):
    def build(self):
        super().build()
        self.blocks[3][0].weight = self.blocks[0][0].weight


class KeepsGradients(Small):
    def on_after_backward(self):
        self.kept = [p.grad.detach() * 2 for p in self.parameters()]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log(
            "product", sum((old * new).sum() for old, new in zip(self.kept, self.gradients(), strict=True))
        )


class NormCallback(Callback):
    def on_after_backward(self, trainer, model):
        model.log("norm", grad_norm(model, 2)["grad_2.0_norm_total"])


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})
        self.beta = 0.9

    def factor(self, parameters):
        return 1.0

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            factor = self.factor(parameters)
            for p in parameters:
                average = self.state[p].setdefault("average", torch.zeros_like(p))
                p.sub_(average.lerp_(p.grad * factor, 1 - self.beta).sign(), alpha=group["lr"])


class Lamb(Lion):
    def factor(self, parameters):
        return 1 / max(1.0, math.sqrt(sum(p.grad.square().sum().item() for p in parameters)))


class Adapting(Lion):
    """As in Prodigy, a step size grows with a sum over all weights."""

    def factor(self, parameters):
        group = self.param_groups[0]
        group["d"] = max(group.get("d", 1e-6), 1e-9 * sum(float((p.grad * p).sum()) for p in parameters) ** 2)
        return group["d"]


class Sam(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.base = torch.optim.SGD(self.param_groups, 0.1)

    def step(self, closure):
        closure()
        parameters = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        norm = torch.stack([p.grad.norm() for p in parameters]).norm()
        steps = [0.05 * p.grad / norm for p in parameters]
        torch._foreach_add_([p.data for p in parameters], steps)
        closure()
        torch._foreach_sub_([p.data for p in parameters], steps)
        self.base.step()


def with_optimizer(kind):
    return type(kind.__name__, (Small,), {"configure_optimizers": lambda self: kind(self.parameters())})


MODELS = (LogsNorms, ClipsByHand, ClipsAsUsual, SkipsOverflows, SkipsInOptimizerStep, BeginsLate, LogsOnRank0)
CASES = {kind.__name__: kind for kind in (*MODELS, Tied, KeepsGradients, Small, with_optimizer(Lion))}


def trained(name, is_piped):
    sent, send, broadcast = [], Group.send, Group.broadcast

    def count(original):
        def counted(group, data, rank):
            sent.append(isinstance(data, torch.Tensor))
            return original(group, data, rank)

        return counted

    with mock.patch.multiple(Group, send=count(send), broadcast=count(broadcast)):
        result = fit(
            *make(CASES[name]), strategy() if is_piped else None, [NormCallback()] * (name == "Small")
        )
    return result, sum(sent)


for name in CASES:
    launch.add(name, trained, name, True)


@pytest.mark.parametrize("name", CASES)
def test_it_sees_the_whole_model(name):
    (results, sent), (expected, _) = zip(*launch[name], strict=True), trained(name, False)
    assert_matches(results, expected)
    for result in results:
        assert not any("gradients" in warning or "each weight" in warning for warning in result.warnings)
        for found, wanted in zip(result.metrics, expected.metrics, strict=True):
            assert not wanted or assert_close(found, wanted, 1e-6) is None
    if name in ("LogsNorms", "ClipsAsUsual", "SkipsOverflows", "BeginsLate", "Small", "Lion"):
        assert not any(sent)  # Only figures travel.


class ReadsInBackward(Small):
    def backward(self, loss):
        loss.backward()
        self.log_dict(grad_norm(self, 2))


class WritesOnRank0(Small):
    def on_after_backward(self):
        if self.trainer.is_global_zero:
            self.head.weight.grad.zero_()


class HooksItsOptimizer(Small):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.register_step_post_hook(lambda *_: self.log_dict(grad_norm(self, 2)))
        return optimizer


REFUSED = {
    "optimizer's hook": (HooksItsOptimizer, "Move that code to on_before_optimizer_step"),
    **{
        kind.__name__: (with_optimizer(kind), "a statistic over all weights")
        for kind in (Lamb, Adapting, Sam)
    },
    "backward": (ReadsInBackward, "Move that code to on_after_backward"),
    "one rank writes": (WritesOnRank0, "on one rank otherwise than on another"),
    "one rank's callback": (Small, "only some ranks"),
}


def refused(name):
    model, loader = make(REFUSED[name][0])
    before = copy.deepcopy(model.double().state_dict())
    callbacks = [NormCallback()] * (name == "one rank's callback" and torch.distributed.get_rank())
    message = refusal(fit, model, loader, strategy(), callbacks)
    assert_close(model.state_dict(), before, 0)
    return message


for name in REFUSED:
    launch.add(name, refused, name)


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_before_the_first_step(name):
    assert all(REFUSED[name][1] in message for message in launch[name])


class Half(Small):
    """Its gradients overflow on the first rank alone in step 1, and it skips a later batch."""

    fused = False

    def data(self):
        return [(x.float(), y) for x, y in super().data()]

    def on_train_batch_start(self, batch, batch_idx):
        self.overflows = self.global_step == 1

    def on_fit_start(self):
        self.blocks[0][0].bias.register_hook(lambda g: g * math.inf if self.overflows else g)

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return None if self.global_step == 3 and not self.fused else loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5, fused=self.fused)


def in_half(is_piped, fused, folder, **options):
    scales = []

    def run(**more):
        model, loader = make(Half)
        model.fused, scaler = fused, torch.amp.GradScaler("cpu", 256.0, growth_interval=2)
        note = LambdaCallback(on_train_batch_end=lambda *_: scales.append(scaler.get_scale()))
        more |= {"precision": None, "plugins": [MixedPrecision("16-mixed", "cpu", scaler)], **options}
        callbacks = [note, ModelCheckpoint(folder, f"half-{fused}", enable_version_counter=False)]
        loader = DataLoader(loader.dataset, 10)
        return fit(
            model, loader, strategy() if is_piped else None, callbacks, enable_checkpointing=True, **more
        )

    run(max_epochs=2)
    return run(max_epochs=4, ckpt_path=f"{folder}/half-{fused}.ckpt"), scales


HALF = {False: {"gradient_clip_val": 0.1}, True: {"accumulate_grad_batches": 2}}
for fused, options in HALF.items():
    launch.add(("half", fused), in_half, True, fused, "half", **options)


@pytest.mark.parametrize("fused", HALF)
def test_all_stages_share_one_loss_scale(fused, tmp_path):
    expected, scales = in_half(False, fused, tmp_path, **HALF[fused])
    assert min(scales) == 128 and max(scales) > 128
    for result, found in launch["half", fused]:
        assert found == scales and result.held < expected.held
        assert_close(result.weights, expected.weights, 2e-3)
