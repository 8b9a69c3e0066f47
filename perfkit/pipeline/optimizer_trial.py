"""Finds out, on copies, whether an optimizer updates each weight without regard to the others."""

from __future__ import annotations

import copy
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from perfkit.core.oom import is_out_of_memory
from perfkit.core.source_lines import refuse_code
from perfkit.core.trees import tensors_in
from perfkit.pipeline.runtime.weights import StageWeight
from perfkit.pipeline.shared_model import SharedModel
from perfkit.trainer import user_code

_KNOWN = ("torch.", "pytorch_lightning.", "lightning.")
# Of each step's gradients. A global clip shows only above its limit, and Adam hides a constant factor.
_SIZES = (1e-2, 1.0, 1e3, 1e-3, 10.0, 1.0, 1e2, 1e-1)
_TOLERANCE = 1e-4


class _Outcome(NamedTuple):
    figures: dict[str, list[Tensor]]  # by weight: how far it moved, its state, and its group's numbers
    has_drawn: bool


def refuse_coupled_optimizers(model: SharedModel) -> None:
    """Collective. Raises on all ranks if an optimizer would act otherwise on one rank's weights alone."""
    for optimizer in model.trainer.optimizers if model.group.size > 1 else ():
        _refuse_hooks_on_gradients(model, optimizer)
        if type(optimizer).__module__.startswith(_KNOWN):
            continue
        with model.randomness.forked(), warnings.catch_warnings(action="ignore"):
            own = _objection(model, optimizer)
        if cause := next(filter(None, model.group.all_gather_object(own)), None):
            raise refuse_code(
                type(optimizer).step,
                f"{type(optimizer).__name__} {cause}, and under PipelineStrategy each rank has only its "
                "stages' weights. Use an optimizer, or a setting of it, that updates each weight by itself, "
                "with gradient_clip_val for a global clip. Or use PlacementStrategy.",
            )


def _refuse_hooks_on_gradients(model: SharedModel, optimizer: Optimizer) -> None:
    tables = (item for name, item in vars(optimizer).items() if _is_hook_table(name, item))
    for hook in (hook for table in tables for hook in table.values()):
        if user_code.reads_gradients(user_code.mentions(hook, model.module)):
            raise refuse_code(
                hook,
                f"The optimizer's hook {getattr(hook, '__name__', hook)} uses gradients, of which each rank "
                "of a pipeline holds a part. Move that code to on_before_optimizer_step, which sees them "
                "all.",
            )


def _is_hook_table(name: str, item: Any) -> bool:
    return type(item) is OrderedDict and name.endswith("_hooks")


def _objection(model: SharedModel, optimizer: Optimizer) -> str | None:
    sample = _sample(model, optimizer)
    try:
        whole = _trial(model, optimizer, dict.fromkeys(sample, 1.0))
        for own in (sample[::2], sample[1::2]) if len(sample) > 1 else ():
            # Without the others it would draw other numbers, so they stay and get other gradients.
            others = dict.fromkeys(sample, 7.0) if whole.has_drawn else {}
            part = _trial(model, optimizer, others | dict.fromkeys(own, 1.0))
            if not all(_agree(whole.figures[weight.name], part.figures[weight.name]) for weight in own):
                return "updates each weight by a statistic over all weights, as a trial on copies showed"
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"fails in a trial on a part of the weights ({type(error).__name__}: {str(error)[:200]})"
    return None


def _sample(model: SharedModel, optimizer: Optimizer) -> list[StageWeight]:
    """Returns the two smallest matrices and the two smallest other weights of each group."""
    sample = []
    for group in optimizer.param_groups:
        weights = (model.weights.by_id.get(id(p)) for p in group["params"] if p.requires_grad)
        by_size = sorted((w for w in weights if w is not None), key=lambda weight: weight.nbytes)
        for is_matrix in (True, False):
            sample += [weight for weight in by_size if (len(weight.spec.shape) > 1) == is_matrix][:2]
    return sample


def _trial(model: SharedModel, optimizer: Optimizer, present: dict[StageWeight, float]) -> _Outcome:
    """Steps a copy that has only the `present` weights, each with a factor for its gradient."""
    device, memo = model.group.device, {id(model.trainer): model.trainer}
    starts, goals = {}, {}
    for at, weight in enumerate(model.weights):
        values = torch.empty(0, dtype=weight.spec.dtype, device=device)
        if weight in present:
            drawn = torch.randn(2, *weight.spec.shape, generator=torch.Generator().manual_seed(at)).to(values)
            starts[weight], goals[weight] = drawn[0] * 1e-2, drawn[1]
            values = starts[weight].clone()
        twin = memo[id(weight.parameter)] = nn.Parameter(values, weight.parameter.requires_grad)
        vars(twin).update(
            {name: item for name, item in vars(weight.parameter).items() if name != "remote_info"}
        )
    trial = _copy_of(optimizer, memo)
    for group in trial.param_groups:
        if group.get("lr") == 0:  # A warm-up starts there.
            group["lr"] = group.get("initial_lr") or 1e-3
    if callable(getattr(trial, "train", None)):  # A schedule-free optimizer steps only in this mode.
        trial.train()
    model.randomness.seed_torch(0)
    before = model.randomness.of_all()
    for size in _SIZES:

        def closure(size: float = size) -> Tensor:
            for weight, factor in present.items():
                twin = memo[id(weight.parameter)]
                twin.grad = (twin.detach() - goals[weight]) * (size * factor)
            return torch.tensor(size, device=device)

        closure()  # SAM's first half comes before its closure.
        trial.step(closure=closure)
    figures = {}
    for weight in present:
        twin = memo[id(weight.parameter)]
        group = next(group for group in trial.param_groups if any(p is twin for p in group["params"]))
        numbers = [torch.tensor(float(item)) for item in group.values() if isinstance(item, Real)]
        figures[weight.name] = [twin.detach() - starts[weight], *tensors_in(trial.state.get(twin)), *numbers]
    return _Outcome(figures, model.randomness.of_all() != before)


def _copy_of(optimizer: Optimizer, memo: dict[int, Any]) -> Any:
    """`deepcopy` alone would drop a subclass's attributes. Hooks, and patches of `step`, are left out."""
    found = {id(optimizer): optimizer}
    for each in _optimizers_in(optimizer, found):
        memo[id(each)] = object.__new__(type(each))
    for each in found.values():
        for name, item in vars(each).items():
            if _is_hook_table(name, item):
                vars(memo[id(each)])[name] = OrderedDict()
            elif not (callable(item) and hasattr(type(each), name)):
                vars(memo[id(each)])[name] = copy.deepcopy(item, memo)
    return memo[id(optimizer)]


def _optimizers_in(optimizer: Optimizer, found: dict[int, Optimizer]) -> Iterator[Optimizer]:
    """Yields it and those that it wraps, and adds them to `found`."""
    yield optimizer
    for value in vars(optimizer).values():
        for item in value if isinstance(value, list | tuple) else (value,):
            if isinstance(item, Optimizer) and id(item) not in found:
                found[id(item)] = item
                yield from _optimizers_in(item, found)


def _agree(first: list[Tensor], second: list[Tensor]) -> bool:
    def is_near(one: Tensor, other: Tensor) -> bool:
        one, other = one.detach().double().nan_to_num(), other.detach().double().nan_to_num()
        return one.shape == other.shape and bool((one - other).norm() <= _TOLERANCE * one.norm())

    return len(first) == len(second) and all(map(is_near, first, second))
