"""Stages for the schedules of `torch.distributed.pipelining`.

Torch's own stage fixes its shapes once. Here a note tells the receiver what each micro-batch brings.

Reading a note blocks the host. A schedule with several stages on a rank asks for receives long before it
needs them, so those are put off: on gloo until the stage computes, and on NCCL, which ignores tags and
pairs messages by their order, at most until the rank's next send or later receive.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist
from torch import Tensor
from torch.distributed import pipelining

from perfkit._torch.pipelining import BareStage, actions_of, new_schedule, run_schedule, start_transfers
from perfkit.distributed.group import FIRST_FREE_TAG, Group
from perfkit.distributed.process_groups import is_lost_contact
from perfkit.distributed.skeleton import Spec
from perfkit.pipeline.planning.schedules import BACKWARD, FORWARD, INPUTS, WEIGHTS, Action

_KINDS = {"F": FORWARD, "B": BACKWARD, "I": INPUTS, "W": WEIGHTS}


class StageMessage(NamedTuple):
    """What a stage sends its neighbour: a journal and activations, or gradients."""

    note: Any
    tensors: dict[Any, Tensor]


class Work(Protocol):
    """No message means that there is nothing to do for that micro-batch."""

    def forward(self, stage: int, index: int, message: StageMessage | None) -> StageMessage | None: ...
    def backward(
        self, stage: int, index: int, message: StageMessage | None, whole: bool
    ) -> StageMessage | None: ...
    def backward_weights(self, stage: int, index: int) -> None: ...


class _LateReceives:
    """One rank's receives that the schedule has asked for, in its order, by stage, direction and index."""

    def __init__(self, keeps_order: bool) -> None:
        self._keeps_order = keeps_order
        self._asked: dict[tuple[int, int, int], Callable[[], list[dist.P2POp]]] = {}
        self._started: dict[tuple[int, int, int], list[Any]] = {}

    def put_off(self, key: tuple[int, int, int], receipts: Callable[[], list[dist.P2POp]]) -> None:
        self._asked[key] = receipts

    def before_send(self) -> None:
        while self._keeps_order and self._asked:
            self._start(next(iter(self._asked)))

    def wait(self, key: tuple[int, int, int]) -> None:
        while key in self._asked:
            self._start(next(iter(self._asked)) if self._keeps_order else key)
        for transfer in self._started.pop(key, ()):
            transfer.wait()

    def _start(self, key: tuple[int, int, int]) -> None:
        self._started[key] = start_transfers(self._asked.pop(key)())


class _Stage(BareStage):
    def __init__(self, index: int, count: int, group: Group, late: _LateReceives | None) -> None:
        super().__init__(index, count, group.device, group.tensors)
        self._late = late
        self.ranks = group
        self.work: Any = None
        self.directions = {1, -1}
        # Both go by direction, which is 1 for forward and -1 for backward, and micro-batch.
        self._inbox: dict[tuple[int, int], Any] = {}
        self._outbox: dict[tuple[int, int], StageMessage | None] = {}

    def _tag(self, sender: int, direction: int, index: int) -> int:
        return FIRST_FREE_TAG + 2 * (index * self.num_stages + sender) + (direction > 0)

    def _sends(self, direction: int, index: int) -> list[dist.P2POp]:
        message, receiver = self._outbox.pop((direction, index), None), self.stage_index + direction
        if not 0 <= receiver < self.num_stages or direction not in self.directions:
            return []
        group, peer = self.ranks, self.stage_index_to_group_rank[receiver]
        tag = self._tag(self.stage_index, direction, index)
        tensors = {} if message is None else message.tensors
        specs = {number: Spec.of(tensor) for number, tensor in tensors.items()}
        group.post(message and (message.note, specs), peer, tag)
        if self._late:
            self._late.before_send()
        contents = [specs[number].bytes_of(tensor).to(group.medium) for number, tensor in tensors.items()]
        return [
            dist.P2POp(dist.isend, part, group.global_rank(peer), group.tensors, tag)
            for part in contents
            if part.numel()
        ]

    def _receipts(self, direction: int, index: int) -> list[dist.P2POp]:
        sender = self.stage_index - direction
        if not 0 <= sender < self.num_stages or direction not in self.directions:
            return []
        group, peer = self.ranks, self.stage_index_to_group_rank[sender]
        tag = self._tag(sender, direction, index)
        announced = group.collect(peer, tag)
        if announced is None:
            return []
        note, specs = announced
        tensors = {number: spec.empty(group.medium) for number, spec in specs.items()}
        self._inbox[direction, index] = StageMessage(note, tensors), specs
        contents = [specs[number].bytes_of(tensor) for number, tensor in tensors.items()]
        return [
            dist.P2POp(dist.irecv, part, group.global_rank(peer), group.tensors, tag)
            for part in contents
            if part.numel()
        ]

    def _receipts_due_now(self, direction: int, index: int) -> list[dist.P2POp]:
        if self._late is None:
            return self._receipts(direction, index)
        self._late.put_off((self.stage_index, direction, index), lambda: self._receipts(direction, index))
        return []

    def _arrived(self, direction: int, index: int) -> StageMessage | None:
        if self._late:
            self._late.wait((self.stage_index, direction, index))
        message, specs = self._inbox.pop((direction, index), (None, {}))
        for number, spec in specs.items():
            message.tensors[number] = message.tensors[number].to(spec.home(self.ranks.device))
        return message

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return self._receipts_due_now(1, fwd_chunk_id)

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return self._sends(1, fwd_chunk_id)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return self._receipts_due_now(-1, bwd_chunk_id)

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return self._sends(-1, bwd_chunk_id)

    def forward_one_chunk(self, fwd_chunk_id: int, *_: Any, **__: Any) -> None:
        arrived = self._arrived(1, fwd_chunk_id)
        self._outbox[1, fwd_chunk_id] = self.work.forward(self.stage_index, fwd_chunk_id, arrived)

    def backward_one_chunk(
        self, bwd_chunk_id: int, loss: Any = None, full_backward: bool = True, last_backward: bool = False
    ) -> None:
        arrived = self._arrived(-1, bwd_chunk_id)
        self._outbox[-1, bwd_chunk_id] = self.work.backward(
            self.stage_index, bwd_chunk_id, arrived, full_backward
        )

    def backward_weight_one_chunk(self, bwd_chunk_id: int, last_backward: bool = False) -> None:
        self.work.backward_weights(self.stage_index, bwd_chunk_id)

    def clear_runtime_states(self) -> None:
        self._inbox.clear()
        self._outbox.clear()


class Stages:
    """This rank's stages, under one of torch's schedules. Stage s runs on rank s % ranks."""

    def __init__(self, schedule: str, count: int, microbatches: int, group: Group) -> None:
        self._group, self.count, self.name = group, count, schedule
        # Where a schedule cannot take so few micro-batches, or that number, it gets some empty ones.
        slots, is_single = microbatches, count == group.size and schedule in ("gpipe", "1f1b")
        kind: type
        if schedule == "gpipe":
            kind = pipelining.ScheduleGPipe if is_single else pipelining.ScheduleLoopedBFS
        elif is_single:
            kind, slots = pipelining.Schedule1F1B, max(slots, count)
        else:
            while slots % max(1, slots // group.size):
                slots += 1
            kind = pipelining.ScheduleInterleaved1F1B
            kind = pipelining.ScheduleInterleavedZeroBubble if schedule == "zero-bubble" else kind
        late = None if is_single else _LateReceives(keeps_order=not group.uses_gloo)
        self._stages = [_Stage(index, count, group, late) for index in range(group.rank, count, group.size)]
        self._schedule = new_schedule(kind, self._stages[0] if is_single else self._stages, slots)
        self._slots, self.microbatches = slots, microbatches

    def forward_only(self) -> Stages:
        """Leaves out the messages of backward, and returns itself."""
        for stage in self._stages:
            stage.directions = {1}
        return self

    def orders(self) -> list[list[Action]]:
        """What each rank does, in order."""
        return [
            [
                Action(stage, _KINDS[kind], index)
                for stage, kind, index in actions_of(self._schedule, rank)
                if index < self.microbatches
            ]
            for rank in range(self._group.size)
        ]

    def run(self, work: Work) -> None:
        for stage in self._stages:
            stage.work = work
        try:
            run_schedule(self._schedule, self._slots)
            self._group.finish()
        except RuntimeError as error:
            if is_lost_contact(error):
                raise self._group.lost(error) from error
            raise
        finally:
            for stage in self._stages:
                stage.work = None
                stage.clear_runtime_states()
