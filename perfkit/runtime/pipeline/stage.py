"""Stages for the schedules of `torch.distributed.pipelining`.

Torch's own stage fixes its shapes once. Here a note tells the receiver what each micro-batch brings.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.pipelining.stage import _PipelineStageBase

from perfkit.planning.pipeline.schedules import BACKWARD, FORWARD, INPUTS, WEIGHTS, Action
from perfkit.runtime.pipeline.skeleton import Spec
from perfkit.runtime.pipeline.wire import FIRST_FREE_TAG, Wire, is_lost_contact

_KINDS = {"F": FORWARD, "B": BACKWARD, "I": INPUTS, "W": WEIGHTS}


class Parcel(NamedTuple):
    note: Any
    tensors: dict[int, Tensor]


class Work(Protocol):
    """No parcel means that there is nothing to do for that micro-batch."""

    def forward(self, stage: int, index: int, parcel: Parcel | None) -> Parcel | None: ...
    def backward(self, stage: int, index: int, parcel: Parcel | None, whole: bool) -> Parcel | None: ...
    def backward_weights(self, stage: int, index: int) -> None: ...


class _Stage(_PipelineStageBase):
    def __init__(self, index: int, count: int, wire: Wire) -> None:
        super().__init__(nn.Module(), index, count, wire.device, wire.tensors)
        self.wire = wire
        self.work: Any = None
        # Both go by direction, which is 1 for forward and -1 for backward, and micro-batch.
        self._inbox: dict[tuple[int, int], Any] = {}
        self._outbox: dict[tuple[int, int], Parcel | None] = {}
        self.args_recv_info = {0: ()}

    def _tag(self, sender: int, direction: int, index: int) -> int:
        return FIRST_FREE_TAG + 2 * (index * self.num_stages + sender) + (direction > 0)

    def _sends(self, direction: int, index: int) -> list[dist.P2POp]:
        parcel, receiver = self._outbox.pop((direction, index), None), self.stage_index + direction
        if not 0 <= receiver < self.num_stages:
            return []
        wire, peer = self.wire, self.stage_index_to_group_rank[receiver]
        tag = self._tag(self.stage_index, direction, index)
        tensors = {} if parcel is None else parcel.tensors
        specs = {number: Spec.of(tensor) for number, tensor in tensors.items()}
        wire.post(parcel and (parcel.note, specs), peer, tag)
        contents = [specs[number].bytes_of(tensor).to(wire.medium) for number, tensor in tensors.items()]
        return [dist.P2POp(dist.isend, part, peer, wire.tensors, tag) for part in contents if part.numel()]

    def _receipts(self, direction: int, index: int) -> list[dist.P2POp]:
        sender = self.stage_index - direction
        if not 0 <= sender < self.num_stages:
            return []
        wire, peer = self.wire, self.stage_index_to_group_rank[sender]
        tag = self._tag(sender, direction, index)
        announced = wire.collect(peer, tag)
        if announced is None:
            return []
        note, specs = announced
        tensors = {number: spec.empty(wire.medium) for number, spec in specs.items()}
        self._inbox[direction, index] = Parcel(note, tensors), specs
        contents = [specs[number].bytes_of(tensor) for number, tensor in tensors.items()]
        return [dist.P2POp(dist.irecv, part, peer, wire.tensors, tag) for part in contents if part.numel()]

    def _arrived(self, direction: int, index: int) -> Parcel | None:
        parcel, specs = self._inbox.pop((direction, index), (None, {}))
        for number, spec in specs.items():
            parcel.tensors[number] = parcel.tensors[number].to(spec.home(self.wire.device))
        return parcel

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return self._receipts(1, fwd_chunk_id)

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return self._sends(1, fwd_chunk_id)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return self._receipts(-1, bwd_chunk_id)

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

    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        """NCCL makes its connections in the first exchange, in which all must take part."""
        return [] if self.wire.uses_gloo or self.wire.size == 1 else super()._get_init_p2p_neighbors_ops()

    def _prepare_forward_infra(self, *_: Any, **__: Any) -> None:
        return None

    _prepare_backward_infra = _prepare_forward_infra

    def _create_grad_recv_info(self, act_send_info: Any) -> tuple[()]:
        return ()


class Stages:
    """This rank's stages, under one of torch's schedules. Stage s runs on rank s % ranks."""

    def __init__(self, schedule: str, count: int, microbatches: int, wire: Wire) -> None:
        self._wire = wire
        self._stages = [_Stage(index, count, wire) for index in range(wire.rank, count, wire.size)]
        # Where a schedule cannot take so few micro-batches, or that number, it gets some empty ones.
        slots, options = microbatches, {"loss_fn": _no_loss, "scale_grads": False}
        self._schedule: Any
        if schedule == "gpipe" and count == wire.size:
            self._schedule = pipelining.ScheduleGPipe(self._stages[0], slots, **options)  # type: ignore[arg-type]
        elif schedule == "gpipe":
            self._schedule = pipelining.ScheduleLoopedBFS(self._stages, slots, **options)  # type: ignore[arg-type]
        elif schedule == "1f1b" and count == wire.size:
            slots = max(slots, count)
            self._schedule = pipelining.Schedule1F1B(self._stages[0], slots, **options)  # type: ignore[arg-type]
        else:
            while slots % max(1, slots // wire.size):
                slots += 1
            kind = pipelining.ScheduleInterleaved1F1B
            kind = pipelining.ScheduleInterleavedZeroBubble if schedule == "zero-bubble" else kind  # type: ignore[assignment]
            # Waiting for a note blocks, so it comes late. NCCL ignores tags, and needs torch's first order.
            self._schedule = kind(self._stages, slots, defer_pp_recv=wire.uses_gloo, **options)  # type: ignore[arg-type]
        self._slots, self._microbatches = slots, microbatches

    def orders(self) -> list[list[Action]]:
        """What each rank does, in order."""
        orders = []
        for rank in range(self._wire.size):
            order, done = [], Counter[tuple[int, int]]()
            for action in filter(None, self._schedule.pipeline_order[rank]):
                if (kind := _KINDS.get(action.computation_type.value)) is not None:
                    index = action.microbatch_index
                    if isinstance(self._schedule, pipelining.Schedule1F1B):  # Its last rank counts from 1.
                        index = done[action.stage_index, kind]
                    done[action.stage_index, kind] += 1
                    order.append(Action(action.stage_index, kind, index))
            orders.append([action for action in order if action.microbatch < self._microbatches])
        return orders

    def run(self, work: Work) -> None:
        for stage in self._stages:
            stage.work = work
        try:
            self._schedule.step(
                arg_mbs=[()] * self._slots, target_mbs=[0] * self._slots, return_outputs=False
            )
            self._wire.finish()
        except RuntimeError as error:
            if is_lost_contact(error):
                raise self._wire.lost(error) from error
            raise
        finally:
            for stage in self._stages:
                stage.work = None
                stage.clear_runtime_states()


def _no_loss(output: Any, target: Any) -> None:
    """The loss is the step's own. Torch only runs backward for a schedule that has a loss function."""
