"""`Group`: some or all of a job's ranks, and the objects and tensors that they send each other."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from perfkit._torch.tensors import no_dispatch, no_torch_function
from perfkit.distributed.process_groups import RankLost, end_groups, is_lost_contact, is_timeout
from perfkit.distributed.skeleton import CPU, Spec, put_together, separate

# An object's first message has a fixed size, so most objects need no second one.
_FRAME_BYTES, _LENGTH_BYTES = 16 * 2**10, 8
_INLINE_BYTES = 64 * 2**10
# At its timeout NCCL aborts the process, so gloo's comes first, with an error that names the cause.
_NCCL_GRACE = timedelta(seconds=60)
_OBJECT_TAG, _BROADCAST_TAG = 1, 2
FIRST_FREE_TAG = 3

_Transfer = Callable[[Tensor, Any], object]  # sends or fills a tensor's bytes, over a process group


class Group:
    """A set of ranks that exchange objects and tensors, over process groups of their own.

    `rank`, `size`, peers and sources all count within the group, in the order of the job's ranks.
    Objects go over gloo, so that reading one stalls no device. Tensors go over the job's backend.

    torch needs every rank of the job to create each process group, in one order. So all ranks make a
    `Group` together, with the same `parts`: disjoint sets of the job's ranks, all of one size. Each rank
    gets the group of its own part, and by default there is one part. A rank that is in no part is not
    `is_member`, and calls only `form_group` and `close`.
    """

    def __init__(
        self, device: torch.device, timeout: timedelta, parts: Iterable[Iterable[int]] | None = None
    ) -> None:
        self._parts, own = _checked_parts(parts), dist.get_rank()
        self._members = next((part for part in self._parts if own in part), [])
        self.is_member = bool(self._members)
        self.rank, self.size = self._members.index(own) if self.is_member else -1, len(self._parts[0])
        self.device, self.timeout = device, timeout
        self.uses_gloo = device.type == "cpu" or dist.get_backend() == "gloo"
        self.medium = CPU if self.uses_gloo else device  # where a tensor must be to travel
        self.is_talking = False
        self._unfinished: list[Any] = []
        self._formed: dict[tuple[tuple[int, ...], str], Any] = {}
        self.objects = self._new_group(range(self.size), on_host=True)
        self.tensors = self.objects if self.uses_gloo else self._new_group(range(self.size))

    @classmethod
    def mesh(cls, device: torch.device, timeout: timedelta, rows: int) -> tuple[Group, Group]:
        """Lays the job's ranks out row by row, and returns this rank's row and its column.

            row 0:  0 1 2       Rank 5 is rank 2 of its row, and rank 1 of its column.
            row 1:  3 4 5

        Every rank calls it, and all later close the two groups in the same order.
        """
        world = dist.get_world_size()
        if rows < 1 or world % rows:
            raise ValueError(f"{world} ranks do not divide into {rows} equal rows.")
        width = world // rows
        row = cls(device, timeout, [range(first, first + width) for first in range(0, world, width)])
        return row, cls(device, timeout, [range(first, world, width) for first in range(width)])

    def global_rank(self, peer: int) -> int:
        """Returns a member's rank in the job, which `P2POp` and torch's collectives take."""
        return self._members[peer]

    @property
    def store(self) -> dist.Store:
        """A key-value store that the members share. It works while they are inside a collective."""
        return self.objects.get_group_store()

    def form_group(self, ranks: Iterable[int], purpose: str = "") -> Any:
        """Returns the process group of some members, which is made at the first call and ends with `close`.

        Every rank of the job makes that first call, with the same arguments, and each part gets its own.
        Each `purpose` has separate groups, so that an urgent message never queues behind a large one.
        """
        key = tuple(sorted(ranks)), purpose
        if key not in self._formed:
            if len(key[0]) == self.size and not purpose:
                return self.tensors
            with self.talking():
                self._formed[key] = self._new_group(key[0])
        return self._formed[key]

    def _new_group(self, ranks: Sequence[int], on_host: bool = False) -> Any:
        timeout = self.timeout if on_host or self.uses_gloo else self.timeout + _NCCL_GRACE
        backend = "gloo" if on_host or (self.uses_gloo and dist.get_backend() == "nccl") else None
        own = None
        for part in self._parts:
            made = dist.new_group([part[rank] for rank in ranks], timeout, backend)
            own = made if part is self._members else own
        return own

    def close(self, after_failure: bool = False) -> None:
        """Ends the process groups. A second call does nothing."""
        groups = [self.objects, *([] if self.uses_gloo else [self.tensors]), *self._formed.values()]
        self.objects = self.tensors = None
        self._formed.clear()
        self._unfinished.clear()
        end_groups(groups, after_failure)

    @contextmanager
    def talking(self, peer: int | None = None) -> Iterator[None]:
        """Hides a transfer from torch's modes, and raises `RankLost` if it loses contact."""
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
        """Explains a backend's error. It names ranks as the job's output does, by their global rank."""
        peer = 1 - self.rank if self.size == 2 else peer
        own = self.global_rank(self.rank)
        other = "another rank" if peer is None else f"rank {self.global_rank(peer)}"
        if is_timeout(error):
            return RankLost(
                f"Rank {own} had no answer from {other} within the timeout of "
                f"{self.timeout.total_seconds():g} s, so a rank is hung and the job ends. If a step really "
                "takes that long, give the strategy a longer timeout=."
            )
        return RankLost(
            f"Rank {own} lost its connection to {other}, so a rank has died and the job ends. Look for "
            "the cause in that rank's output. If it shows none, the system may have killed it for lack of "
            "memory."
        )

    # Small objects, which hold no large tensor.

    def post(self, data: Any, peer: int, tag: int) -> None:
        """Starts to send, and returns at once. The peer calls `collect`."""
        with self.talking(peer):
            for part in _frames(pickle.dumps(data)):
                self._unfinished.append(dist.isend(part, self.global_rank(peer), self.objects, tag))

    def collect(self, peer: int, tag: int) -> Any:
        """Waits for what the peer posted under this tag."""
        with self.talking(peer):
            return _read(lambda part: dist.recv(part, self.global_rank(peer), self.objects, tag))

    def finish(self) -> None:
        """Waits until all that was posted has left."""
        with self.talking():
            while self._unfinished:
                self._unfinished.pop().wait()

    def all_gather_numbers(self, numbers: Sequence[int], seconds: float | None = None) -> list[list[int]]:
        """Returns each member's numbers, of which all give as many. `seconds` shortens the timeout.

        It is cheap enough for every layer: one round of messages, no pickling, and the backend's own errors.
        """
        outgoing = torch.tensor([numbers] * self.size, dtype=torch.int64, device="cpu")
        incoming, options = torch.empty_like(outgoing), dist.AllToAllOptions()
        if seconds is not None:
            options.timeout = timedelta(seconds=seconds)
        self.objects.alltoall_base(incoming, outgoing, [], [], options).wait()
        return incoming.tolist()

    def barrier(self) -> None:
        """Waits for all members. Call it between a large send and `close`, which drops unsent bytes."""
        with self.talking():
            self.all_gather_numbers([0])

    # Objects with tensors of any size. Those from a device arrive on the receiver's device.

    def send(self, data: Any, peer: int) -> None:
        with self.talking(peer):
            (header, large), target = _packed(data), self.global_rank(peer)
            self.post(header, peer, _OBJECT_TAG)
            self._send_all(large, lambda part, over: dist.send(part, target, over, _OBJECT_TAG))
            self.finish()

    def receive(self, peer: int) -> Any:
        with self.talking(peer):
            header, source = self.collect(peer, _OBJECT_TAG), self.global_rank(peer)
            return self._unpacked(header, lambda into, over: dist.recv(into, source, over, _OBJECT_TAG))

    def broadcast(self, data: Any, source: int) -> Any:
        """Returns the source's `data` on every member."""
        if self.size == 1:
            return data
        transfer = functools.partial(self._broadcast_bytes, source)
        with self.talking(None if source == self.rank else source):
            if source != self.rank:
                return self._unpacked(_read(lambda part: transfer(part, self.objects)), transfer)
            header, large = _packed(data)
            for part in _frames(pickle.dumps(header)):
                transfer(part, self.objects)
            self._send_all(large, transfer)
            return data

    def gather_object(self, data: Any, target: int) -> list[Any]:
        """Returns each member's `data` on the target, and an empty list on the others."""
        if self.rank != target:
            self.send(data, target)
            return []
        return [data if rank == target else self.receive(rank) for rank in range(self.size)]

    def all_gather_object(self, data: Any) -> list[Any]:
        """Returns each member's `data` on every member."""
        with self.talking():
            header, large = _packed(data)
            others = [rank for rank in range(self.size) if rank != self.rank]
            for peer in others:
                self.post(header, peer, _OBJECT_TAG)
            headers = {peer: self.collect(peer, _OBJECT_TAG) for peer in others}
            self.finish()
            found = []
            for rank in range(self.size):
                transfer = functools.partial(self._broadcast_bytes, rank)
                if rank == self.rank:
                    self._send_all(large, transfer)
                found.append(data if rank == self.rank else self._unpacked(headers[rank], transfer))
            return found

    # Bare tensors.

    def share(self, tensor: Tensor | None, spec: Spec, source: int) -> Tensor:
        """Broadcasts a tensor whose spec every member knows."""
        with self.talking(None if source == self.rank else source):
            over, medium = self._route(spec)
            carrier = spec.empty(medium) if tensor is None else tensor.to(medium)
            if carrier.numel():
                self._broadcast_bytes(source, spec.bytes_of(carrier), over)
            return carrier.to(spec.home(self.device)) if tensor is None else tensor

    def add_up(self, tensor: Tensor, ranks: Sequence[int] | None = None) -> None:
        """All-reduces in place: over all members, or over `ranks` that `form_group` has been given."""
        is_all = ranks is None or len(ranks) == self.size
        over = self.tensors if is_all else self._formed[tuple(sorted(ranks or ())), ""]
        with self.talking():
            dist.all_reduce(tensor, group=over)

    def _route(self, spec: Spec) -> tuple[Any, torch.device]:
        return (self.objects, CPU) if spec.on_host else (self.tensors, self.medium)

    def _broadcast_bytes(self, source: int, content: Tensor, over: Any) -> None:
        if self.size != 2 or over is not self.objects:
            dist.broadcast(content, self.global_rank(source), over)
        else:  # gloo runs a collective on another thread, which triples the cost of a small one.
            transfer = over.send if source == self.rank else over.recv
            transfer([content], 1 - self.rank, _BROADCAST_TAG).wait()

    def _send_all(self, large: list[tuple[Spec, Tensor]], send: _Transfer) -> None:
        for spec, tensor in large:
            over, medium = self._route(spec)
            send(spec.bytes_of(tensor).to(medium), over)

    def _unpacked(self, header: Any, fill: _Transfer) -> Any:
        skeleton, entries = header
        tensors = []
        for spec, requires_grad, content in entries:
            over, medium = self._route(spec)
            tensor = spec.empty(medium if content is None else CPU)
            if content is None:
                fill(spec.bytes_of(tensor), over)
            elif content:
                spec.bytes_of(tensor).copy_(torch.frombuffer(content, dtype=torch.uint8))
            tensors.append(tensor.to(spec.home(self.device)).requires_grad_(requires_grad))
        return put_together(skeleton, tensors.__getitem__)


def _checked_parts(parts: Iterable[Iterable[int]] | None) -> list[list[int]]:
    world = range(dist.get_world_size())
    listed = [sorted(part) for part in ([world] if parts is None else parts)]
    ranks = [rank for part in listed for rank in part]
    if not ranks or len(set(map(len, listed))) > 1 or len(set(ranks) & set(world)) < len(ranks):
        raise ValueError(f"{listed} are not disjoint sets, all of one size, of the ranks 0 to {world[-1]}.")
    return listed


def _packed(data: Any) -> tuple[Any, list[tuple[Spec, Tensor]]]:
    """Returns a header that holds all but the large tensors, and those tensors."""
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
