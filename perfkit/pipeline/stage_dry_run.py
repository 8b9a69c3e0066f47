"""A dry run of one stage, through which a memory policy plans."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from perfkit.distributed.skeleton import fresh_copy
from perfkit.pipeline.runtime.backward import Graph
from perfkit.pipeline.runtime.stage import StageMessage
from perfkit.pipeline.splitting import SplitStages
from perfkit.trainer.dry_run import DryRun, undone
from perfkit.trainer.step_hooks import StepHooks


class StageDryRun(DryRun):
    """A stage's forward on a micro-batch that has arrived, and its backward from gradients of one."""

    def __init__(
        self,
        trainer: Any,
        stages: SplitStages,
        batch: Any,
        message: StageMessage,
        run_stage: Callable[[StageMessage], tuple[Graph, StageMessage, Any]],
    ) -> None:
        super().__init__(trainer, (batch, list(message.tensors.values())))
        self._message, self._run_stage = message, run_stage
        self._writes_weights = None if stages.structure.written_weights else False

    def max_over_ranks(self, figure: float) -> float:
        return figure  # A stage makes its dry runs alone.

    def undone(self) -> AbstractContextManager[StepHooks]:
        return undone(self._trainer, self._message.tensors, writes_weights=self._writes_weights)

    def forward_and_backward(self, *, keeps_outputs: bool) -> Any:
        aliases = {number: tensor.detach() for number, tensor in self._message.tensors.items()}
        graph, leaving, output = self._run_stage(StageMessage(fresh_copy(self._message.note), aliases))
        roots = leaving.tensors if leaving.note is None else leaving.note.differentiable
        graph.take({key: torch.ones_like(leaving.tensors[key]) for key in roots})
        results = output, leaving.tensors if keeps_outputs else None
        del leaving, roots
        graph.backward()
        return results
