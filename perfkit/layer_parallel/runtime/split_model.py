"""Runs a model's training steps under splits. The model gets no hooks: a torch function mode sees its ops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from perfkit._torch.autograd import redispatch_backward
from perfkit._torch.distributed import broadcast_coalesced
from perfkit._torch.modules import BatchNorm, buffers_of
from perfkit._torch.transforms import may_be_transformed, running_transforms
from perfkit.core.source_lines import refuse_call
from perfkit.core.storages import PLAIN_TYPES
from perfkit.core.trees import tensors_in
from perfkit.distributed.group import Group
from perfkit.distributed.process_groups import RankLost
from perfkit.formats.parallel_plan import LayerKey, Split
from perfkit.layer_parallel.runtime import layers, layout_preserving_ops
from perfkit.layer_parallel.runtime.choices import SplitChoices
from perfkit.layer_parallel.runtime.gradients import BUCKET_BYTES, averaging, ranks_reach_the_same
from perfkit.layer_parallel.runtime.split_tensor import as_plain_tensors
from perfkit.layer_parallel.runtime.step import Forks, SplitStep
from perfkit.layer_parallel.runtime.weights import ShardedWeights
from perfkit.recompute.tape import ModulePaths

_RULES = layers.RULES | layout_preserving_ops.RULES
_BACKWARD = frozenset({Tensor.backward, torch.autograd.backward})


class _Splitting(TorchFunctionMode):
    def __init__(self, step: SplitStep, around_backward: Callable[[Any], Any]) -> None:
        super().__init__()
        self._step, self._around_backward = step, around_backward
        self._is_in_backward = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, None
        if (rule := _RULES.get(func)) is not None:
            if self._step.may_split:
                result = rule(self._step, func, *args, **kwargs)
            elif may_be_transformed() and any(isinstance(arg, nn.Parameter) for arg in args):
                _check_is_not_traced()
        elif func is F.batch_norm and may_be_transformed():
            _check_needs_no_statistics(*args, **kwargs)
        elif func is F.batch_norm:
            result = layout_preserving_ops.batch_norm(self._step, func, *args, **kwargs)
        elif func in _BACKWARD and not self._is_in_backward:
            self._is_in_backward = True
            try:
                with self._around_backward(args[0] if args else kwargs["tensors"]):
                    return self._differentiate(func, types, args, kwargs)
            finally:
                self._is_in_backward = False
        elif func in _BACKWARD or func is torch.autograd.grad:
            return self._differentiate(func, types, args, kwargs)
        return func(*args, **kwargs) if result is None else result

    def _differentiate(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not self._step.may_rerun or any(kind not in PLAIN_TYPES for kind in types):
            return func(*args, **kwargs)
        with self:  # A checkpoint's second run of BatchNorm must share its statistics too.
            return redispatch_backward(func, types, args, kwargs)


def _check_is_not_traced() -> None:
    if "linearize" in running_transforms():
        raise refuse_call(
            "torch.func.linearize does not work with LayerParallelStrategy, because it cannot trace the "
            "gathering of a sharded weight. Use torch.func.jvp."
        )


def _check_needs_no_statistics(*args: Any, training: bool = False, **_: Any) -> None:
    if training or any(arg is True for arg in args):
        what = next((f"torch.func.{name}" for name in running_transforms()), "Forward-mode differentiation")
        raise refuse_call(
            f"{what} runs a BatchNorm, and LayerParallelStrategy cannot give it the whole batch's statistics "
            "there. Put that module in eval mode, or use GroupNorm."
        )


class SplitModel:
    """A model whose training steps run under splits. Every rank makes one, and calls it alike.

    With a `whole_weights_reason`, the work is split but no weight is sharded.
    """

    def __init__(
        self,
        group: Group,
        model: nn.Module,
        optimizers: Callable[[], Sequence[Optimizer]],
        whole_weights_reason: str | None = None,
    ) -> None:
        self.choices, self.data_parallel = SplitChoices(), Split.data_parallel(group.size)
        self.weights = ShardedWeights(group, model, optimizers, whole_weights_reason)
        self.averages_gradients = True
        self.ran: dict[LayerKey, Split] = {}  # in the last step
        self._model, self._paths = model, ModulePaths(model)
        self._forks: Forks = {}
        self._mode: _Splitting | None = None
        self._is_in_step = False
        modules = list(model.modules())
        self._sparse = {
            id(m.weight) for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse
        }
        self._group, self._all_ranks = group, group.form_group(range(group.size), "gradients")

    @contextmanager
    def step(self) -> Iterator[None]:
        self.weights.begin_step()
        self._copy_first_ranks_buffers()
        step = SplitStep(self._group, self.choices, self._paths, self.weights, self._forks)
        self._mode, self._is_in_step = _Splitting(step, self._around_backward), True
        try:
            with self._mode, torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self._is_in_step = False
        step.close()
        self.ran = step.ran

    def recover(self, survivors: Group | None, first_failed: int | None) -> bool:
        """Makes the model whole after a failure, or returns False. Without `survivors`, a rank is gone."""
        is_whole = self.weights.recover(survivors)
        if survivors is not None and first_failed is not None and is_whole:
            # The other ranks may have updated theirs from a collective that was aborted.
            statistics = [b for m in self._model.modules() if isinstance(m, BatchNorm) for b in m.buffers()]
            with suppress(RankLost):
                sound = survivors.broadcast([buffer.cpu() for buffer in statistics], first_failed)
                for buffer, theirs in zip(statistics, sound, strict=False):
                    buffer.data.copy_(theirs)
                survivors.barrier()
        return is_whole

    def backward(self) -> Any:
        """Returns the context for a backward pass, which may follow its step or be a part of it."""
        return nullcontext() if self._is_in_step or self._mode is None else self._mode

    @contextmanager
    def _around_backward(self, roots: Any) -> Iterator[None]:
        averages = self.averages_gradients and self._group.size > 1
        if averages:
            with averaging(self._group, *self._replicated(), overlap=self._may_overlap(roots)):
                yield
        else:
            yield
        self.weights.leave_graph(gradients_differ=not averages)

    def _may_overlap(self, roots: Any) -> bool:
        """Whether buckets may leave during backward. NCCL needs one order of collectives on all ranks.

        A weight that only some ranks use moves its bucket among their other collectives.
        """
        if self._group.uses_gloo:
            return True
        with as_plain_tensors():
            return ranks_reach_the_same(self._group, tensors_in(roots), self._model.parameters())

    def _replicated(self) -> tuple[list[tuple[Tensor, Any]], list[Tensor]]:
        dense: list[tuple[Tensor, Any]] = []
        sparse: list[Tensor] = []
        rank = self._group.rank
        for parameter in reversed([p for p in self._model.parameters() if p.requires_grad]):
            if id(parameter) in self._sparse:
                sparse.append(parameter)
            elif (shard := self.weights.shards.get(id(parameter))) is None:
                dense.append((parameter, self._all_ranks))
            elif len(shard.replicas) > 1 and rank in shard.replicas:
                dense.append((parameter, shard.gradient_group))
        return dense, sparse

    def _copy_first_ranks_buffers(self) -> None:
        """Broadcasts buffers as DDP does, but for BatchNorm's, which agree. Pruning adds more as it goes."""
        modules = (m for m in self._model.modules() if buffers_of(m) and not isinstance(m, BatchNorm))
        if buffers := [buffer.data for module in modules for buffer in module.buffers(recurse=False)]:
            broadcast_coalesced(self._all_ranks, buffers, BUCKET_BYTES, 0)
