"""What perfkit assumes of `torch.distributed.pipelining`."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed import pipelining as schedules

from perfkit._torch import pipelining
from perfkit._torch.contracts.distributed import one_rank


class _Noting(pipelining.BareStage):
    """Notes what the schedule has it compute, and exchanges nothing."""

    ran: list[tuple[int, str, int]]

    def forward_one_chunk(self, index: int, *_: Any, **__: Any) -> None:
        self.ran.append((self.stage_index, "F", index))

    def backward_one_chunk(
        self, index: int, loss: Any = None, full_backward: bool = True, last_backward: bool = False
    ) -> None:
        self.ran.append((self.stage_index, "B" if full_backward else "I", index))

    def backward_weight_one_chunk(self, index: int, last_backward: bool = False) -> None:
        self.ran.append((self.stage_index, "W", index))

    def get_fwd_recv_ops(self, *_: Any) -> list[Any]:
        return []

    get_fwd_send_ops = get_bwd_recv_ops = get_bwd_send_ops = get_fwd_recv_ops
    clear_runtime_states = get_fwd_recv_ops


def check_each_schedule_drives_a_bare_stage_in_its_stated_order() -> None:
    single = schedules.ScheduleGPipe, schedules.Schedule1F1B
    looped = (
        schedules.ScheduleLoopedBFS,
        schedules.ScheduleInterleaved1F1B,
        schedules.ScheduleInterleavedZeroBubble,
    )
    with one_rank() as world:
        for kind in (*single, *looped):
            stage = _Noting(0, 1, torch.device("cpu"), world)
            stage.ran = []
            schedule = pipelining.new_schedule(kind, stage if kind in single else [stage], 3)
            for _ in range(2):
                pipelining.run_schedule(schedule, 3)
            assert stage.ran == 2 * pipelining.actions_of(schedule, 0) and len(stage.ran) >= 12
    assert pipelining.start_transfers([]) == []


def check_backward_runs_in_halves() -> None:
    given, weight = torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.full((2,), 3.0))
    _, groups = pipelining.backward_for_inputs([(given * weight).sum()], None, [given], iter([weight]))
    (group,) = groups
    assert given.grad is not None and given.grad.tolist() == [3, 3] and not weight.grad
    assert [node.variable for node in group["params"]] == [weight]
    assert len(group["intermediates"]) == len(group["grads"]) == 1
    pipelining.backward_for_weights(iter([weight]), groups, retain_graph=True)
    assert weight.grad is not None and weight.grad.tolist() == [1, 1]
