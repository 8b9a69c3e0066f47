"""The internals of `torch.distributed.pipelining`."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import Schedule1F1B

from perfkit._torch.release import private

backward_for_inputs = private("torch.distributed.pipelining._backward:stage_backward_input")
backward_for_weights = private("torch.distributed.pipelining._backward:stage_backward_weight")
# Starts sends or receives as the schedules do. On NCCL, both ends must batch them alike.
start_transfers = private("torch.distributed.pipelining.schedules:_batch_p2p")
_StageBase: Any = private("torch.distributed.pipelining.stage:_PipelineStageBase")


class BareStage(_StageBase):
    """A stage for torch's schedules that has no module, and infers no shapes.

    A subclass gives `get_{fwd,bwd}_{recv,send}_ops`, `{forward,backward,backward_weight}_one_chunk` and
    `clear_runtime_states`.
    """

    def __init__(self, index: int, count: int, device: torch.device, group: Any) -> None:
        super().__init__(nn.Module(), index, count, device, group)
        self.args_recv_info = {0: ()}

    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        """Returns a first exchange only on NCCL, which connects then, and needs every rank to take part."""
        needs_none = self.device.type == "cpu" or dist.get_backend(self.group) == "gloo"
        return [] if needs_none or self.group_size == 1 else super()._get_init_p2p_neighbors_ops()

    def _prepare_forward_infra(self, *_: Any, **__: Any) -> None:
        return None

    _prepare_backward_infra = _prepare_forward_infra

    def _create_grad_recv_info(self, act_send_info: Any) -> tuple[()]:
        return ()


def new_schedule(kind: Any, stages: Any, microbatches: int) -> Any:
    # torch runs backward only for a schedule with a loss function, though the loss is the stage's own.
    return kind(stages, microbatches, loss_fn=lambda output, target: target, scale_grads=False)


def run_schedule(schedule: Any, microbatches: int) -> None:
    schedule.step(target=torch.empty(microbatches, 0, device="cpu"), return_outputs=False)


def actions_of(schedule: Any, rank: int) -> list[tuple[int, str, int]]:
    """Returns a rank's actions in order, each as its stage, kind ("F", "B", "I" or "W") and micro-batch."""
    actions: list[tuple[int, str, int]] = []
    done = dict.fromkeys("FBIW", 0)
    for action in filter(None, schedule.pipeline_order[rank]):
        if (kind := action.computation_type.value) in done:
            # The last rank of this one counts from 1.
            is_miscounted = isinstance(schedule, Schedule1F1B)
            actions.append(
                (action.stage_index, kind, done[kind] if is_miscounted else action.microbatch_index)
            )
            done[kind] += 1
    return actions
