"""The pipeline's own process groups, and objects and tensors sent over them."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from perfkit._torch.tensors import no_dispatch, no_torch_function
from perfkit.distributed.process_groups import RankLost, end_groups, is_lost_contact, is_timeout
from perfkit.distributed.skeleton import CPU, Spec, put_together, separate

# A note's first message has a fixed size, so most notes need no second one.
_FRAME_BYTES, _LENGTH_BYTES = 16 * 2**10, 8
_INLINE_BYTES = 64 * 2**10
# At its timeout NCCL aborts the process, so gloo's comes first, with an error that names the cause.
_NCCL_GRACE = timedelta(seconds=60)
_OBJECT_TAG = 1
FIRST_FREE_TAG = 2


class Group:
    """Notes go over gloo, so that reading one stalls no device. Tensors go over the job's own backend."""

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.device, self.timeout = device, timeout
        self.uses_gloo = device.type == "cpu" or dist.get_backend() == "gloo"
        self.medium = CPU if self.uses_gloo else device
        self.is_talking = False
        self._unfinished: list[Any] = []
        self._groups: dict[tuple[int, ...], Any] = {}
        self.notes: Any = dist.new_group(backend="gloo", timeout=timeout)
        self.tensors: Any = self.notes if self.uses_gloo else self._new_group(None)

    def _new_group(self, ranks: list[int] | None) -> Any:
        return dist.new_group(ranks, self.timeout if self.uses_gloo else self.timeout + _NCCL_GRACE)

    def close(self, after_failure: bool = False) -> None:
        groups = [self.notes, *([] if self.uses_gloo else [self.tensors]), *self._groups.values()]
        self.notes = self.tensors = None
        self._groups.clear()
        self._unfinished.clear()
        end_groups(groups, after_failure)

    @contextmanager
    def talking(self, peer: int | None = None) -> Iterator[None]:
        """Out of the sight of any mode, and with a message for a rank that is gone."""
        was_talking, self.is_talking = self.is_talking, True
        try:
            with no_torch_function(), no_dispatch():
                yield
        except RuntimeError as error:
            if is_lost_contact(error):
                raise self.lost(error, peer) from error
            raise
        finally:
            self.is_talking = was_talking

    def lost(self, error: BaseException, peer: int | None = None) -> RankLost:
        peer = 1 - self.rank if self.size == 2 else peer
        other = "another rank" if peer is None else f"rank {peer}"
        if is_timeout(error):
            return RankLost(
                f"Rank {self.rank} had no answer from {other} within the timeout of "
                f"{self.timeout.total_seconds():g} s, so a rank is hung and the job ends. If a step can "
                "rightly take that long, give PipelineStrategy a longer timeout=."
            )
        return RankLost(
            f"Rank {self.rank} lost its connection to {other}, so a rank has died and the job ends. Look for "
            "the cause in that rank's output; a rank that the system killed for memory leaves none."
        )

    # Notes: objects with no large tensor.

    def post(self, note: Any, peer: int, tag: int) -> None:
        """Returns at once. `finish` waits until all that was posted has left."""
        with self.talking(peer):
            for part in _frames(pickle.dumps(note)):
                self._unfinished.append(dist.isend(part, peer, self.notes, tag))

    def collect(self, peer: int, tag: int) -> Any:
        with self.talking(peer):
            return _read(lambda part: dist.recv(part, peer, self.notes, tag))

    def finish(self) -> None:
        with self.talking():
            while self._unfinished:
                self._unfinished.pop().wait()

    # Objects with tensors of any size, which arrive on the device that matches the sender's.

    def send(self, data: Any, peer: int) -> None:
        with self.talking(peer):
            note, large = _packed(data)
            self.post(note, peer, _OBJECT_TAG)
            for spec, tensor in large:
                group, medium = self._route(spec)
                dist.send(spec.bytes_of(tensor).to(medium), peer, group, _OBJECT_TAG)
            self.finish()

    def receive(self, peer: int) -> Any:
        with self.talking(peer):
            note = self.collect(peer, _OBJECT_TAG)
            return self._unpacked(note, lambda into, group: dist.recv(into, peer, group, _OBJECT_TAG))

    def broadcast(self, data: Any, source: int) -> Any:
        if self.size == 1:
            return data
        with self.talking(None if source == self.rank else source):
            if source != self.rank:
                note = _read(lambda part: dist.broadcast(part, source, self.notes))
                return self._unpacked(note, lambda into, group: dist.broadcast(into, source, group))
            note, large = _packed(data)
            for part in _frames(pickle.dumps(note)):
                dist.broadcast(part, source, self.notes)
            for spec, tensor in large:
                group, medium = self._route(spec)
                dist.broadcast(spec.bytes_of(tensor).to(medium), source, group)
            return data

    def all_gather_object(self, data: Any) -> list[Any]:
        """Each rank's `data`, on every rank."""
        with self.talking():
            note, large = _packed(data)
            others = [rank for rank in range(self.size) if rank != self.rank]
            for peer in others:
                self.post(note, peer, _OBJECT_TAG)
            notes = {peer: self.collect(peer, _OBJECT_TAG) for peer in others}
            self.finish()
            found = []
            for rank in range(self.size):
                if rank == self.rank:
                    for spec, tensor in large:
                        group, medium = self._route(spec)
                        dist.broadcast(spec.bytes_of(tensor).to(medium), rank, group)
                    found.append(data)
                else:
                    found.append(self._unpacked(notes[rank], _broadcast_from(rank)))
            return found

    def share(self, tensor: Tensor | None, spec: Spec, source: int) -> Tensor:
        """Broadcasts a tensor whose spec every rank knows."""
        with self.talking(None if source == self.rank else source):
            group, medium = self._route(spec)
            carrier = spec.empty(medium) if tensor is None else tensor.to(medium)
            if carrier.numel():
                dist.broadcast(spec.bytes_of(carrier), source, group)
            return carrier.to(spec.home(self.device)) if tensor is None else tensor

    def form_group(self, ranks: Sequence[int]) -> None:
        """Every rank must call it, a member or not."""
        if len(ranks) < self.size and tuple(ranks) not in self._groups:
            with self.talking():
                self._groups[tuple(ranks)] = self._new_group(list(ranks))

    def add_up(self, tensor: Tensor, ranks: Sequence[int] | None = None) -> None:
        with self.talking():
            dist.all_reduce(tensor, group=self._groups.get(tuple(ranks or ()), self.tensors))

    def _route(self, spec: Spec) -> tuple[Any, torch.device]:
        return (self.notes, CPU) if spec.on_host else (self.tensors, self.medium)

    def _unpacked(self, note: Any, fill: Any) -> Any:
        skeleton, entries = note
        tensors = []
        for spec, requires_grad, content in entries:
            group, medium = self._route(spec)
            tensor = spec.empty(medium if content is None else CPU)
            if content is None:
                fill(spec.bytes_of(tensor), group)
            elif content:
                spec.bytes_of(tensor).copy_(torch.frombuffer(content, dtype=torch.uint8))
            tensors.append(tensor.to(spec.home(self.device)).requires_grad_(requires_grad))
        return put_together(skeleton, tensors.__getitem__)


def _broadcast_from(rank: int) -> Any:
    return lambda into, group: dist.broadcast(into, rank, group)


def _packed(data: Any) -> tuple[Any, list[tuple[Spec, Tensor]]]:
    skeleton, tensors = separate(data)
    entries, large = [], []
    for tensor in tensors:
        spec, content = Spec.of(tensor), None
        if tensor.nbytes <= _INLINE_BYTES:
            content = bytearray(spec.bytes_of(tensor).cpu().numpy())
        else:
            large.append((spec, tensor))
        entries.append((spec, tensor.requires_grad and tensor.is_leaf, content))
    return (skeleton, entries), large


def _frames(content: bytes) -> list[Tensor]:
    framed = bytearray((len(content).to_bytes(_LENGTH_BYTES, "little") + content).ljust(_FRAME_BYTES, b"\0"))
    whole = torch.frombuffer(framed, dtype=torch.uint8)
    return [whole] if len(framed) == _FRAME_BYTES else [whole[:_FRAME_BYTES], whole[_FRAME_BYTES:]]


def _read(fill: Any) -> Any:
    first = bytearray(_FRAME_BYTES)
    fill(torch.frombuffer(first, dtype=torch.uint8))
    rest = bytearray(max(0, int.from_bytes(first[:_LENGTH_BYTES], "little") + _LENGTH_BYTES - _FRAME_BYTES))
    if rest:
        fill(torch.frombuffer(rest, dtype=torch.uint8))
    return pickle.loads(first[_LENGTH_BYTES:] + rest)
