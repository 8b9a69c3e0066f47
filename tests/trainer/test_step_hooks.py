"""Lightning's step is patched once at each point, whoever subscribes, and in whatever order."""

import itertools

import pytest
import pytorch_lightning as pl

from perfkit.trainer.step_hooks import Order, Point, StepHooks
from tests.support.budgets import Task, rows, train


def noting(calls, name):
    def subscriber(proceed, *args, **kwargs):
        calls.append(name)
        return proceed(*args, **kwargs)

    return subscriber


class Subscribes(pl.Callback):
    def __init__(self, subscriptions):
        self.subscriptions, self.calls = subscriptions, []

    def on_train_start(self, trainer, module):
        self.hooks = [StepHooks(trainer, order) for order, _ in self.subscriptions]
        for hooks, (order, point) in zip(self.hooks, self.subscriptions, strict=True):
            hooks.on(point, noting(self.calls, (order, point)))
        self.patched = vars(trainer.strategy).get("training_step")

    def on_train_end(self, trainer, module):
        for hooks in self.hooks:
            hooks.close()


@pytest.mark.parametrize("orders", list(itertools.permutations([Order.TUNER, Order.PROFILER, Order.MEMORY])))
def test_subscribers_run_in_the_stated_order_under_one_patch(orders):
    callback = Subscribes([(order, Point.FORWARD) for order in orders])
    trainer = train(Task, rows(1, 8), extra=[callback], measure=False).trainer
    assert [order for order, _ in callback.calls] == sorted(orders)
    assert callback.patched.__wrapped__.__func__ is type(trainer.strategy).training_step
    assert "training_step" not in vars(trainer.strategy)


def test_the_points_come_in_the_order_of_the_diagram():
    names = "ADVANCE FETCH_START FETCH_END TRANSFER BATCH OPTIMIZER FORWARD ZERO_GRAD BACKWARD BEFORE_UPDATE"
    points = [Point[name] for name in f"{names} CLIP_BY_NORM BATCH_END EPOCH_END".split()]
    callback = Subscribes([(Order.STRATEGY, point) for point in points])
    train(Task, rows(1, 8), extra=[callback], measure=False, gradient_clip_val=1.0)
    assert list(dict.fromkeys(point for _, point in callback.calls)) == points
