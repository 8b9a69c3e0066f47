"""One stage's run of the user's step, on one micro-batch.

Every stage runs the step from its first line. An *event* is a unit's call, or a glue op on a weight or
on what an earlier event made. A stage executes its own events and notes their results in a journal:

    stage 0   execute, note ─▶ cut
    stage 1   replay ────────▶ execute, note ─▶ cut
    stage 2   replay ─────────────────────────▶ execute ─▶ loss

A replayed event returns the noted Python values, such as that of `.item()`. Of its tensors, those that
the step still held at the cut come with the journal, and the others are placeholders, with just a shape.
So nothing is traced or frozen, and each micro-batch may have its own shapes and take its own path.
"""

from __future__ import annotations

import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from perfkit._torch.autograd import top_saved_tensor_hooks
from perfkit._torch.tensors import (
    base_of,
    is_held,
    no_torch_function,
    version_of,
)
from perfkit._torch.transforms import may_be_transformed, running_transforms
from perfkit.core.host_rng import HostState, host_state, set_host_state
from perfkit.core.rng import TorchState
from perfkit.core.source_lines import refuse_call
from perfkit.distributed.skeleton import CPU, put_together, take_apart
from perfkit.errors import PerfkitError
from perfkit.microbatch.detaching import enter
from perfkit.microbatch.events import (
    BACKWARD_PASSES,
    EventMode,
    ModelView,
    OpCall,
    PlaceholderTensor,
    in_custom_function,
)
from perfkit.microbatch.recording import Observer

Call = tuple[str, int]  # a unit's name, and how often it was called before


class StageEnded(BaseException):
    """Unwinds the user's step, past its `except Exception`."""


@dataclass
class Journal:
    """What the stages before have done with one micro-batch."""

    seed: int
    # An event's name, its result, and the numbers of the tensors that it wrote into, by operand.
    entries: list[tuple[str, Any, dict[int, int]]] = field(default_factory=list)
    # The random state that glue drew from, by the number of entries before it.
    torch_states: dict[int, TorchState] = field(default_factory=dict)
    host_states: dict[int, HostState] = field(default_factory=dict)
    host_state: HostState | None = None  # at the cut, where each stage goes on from the one before
    numbered: int = 0
    differentiable: Collection[int] = ()  # of the tensors that come with it
    logs: list[Any] = field(default_factory=list)


class StageExecutor(EventMode):
    """Runs the step on one micro-batch: replays the earlier stages' events, and executes this stage's."""

    def __init__(
        self,
        model: ModelView,
        journal: Journal,
        arrived: dict[int, Tensor] | None = None,
        ends_at: Callable[[Call], bool] | None = None,
        observer: Observer | None = None,
        sees_functions: bool = False,
    ) -> None:
        """The first stage has no `arrived`, and the last no `ends_at`."""
        super().__init__(model, sees_functions)
        self.journal, self._ends_at, self._observer = journal, ends_at, observer
        self._is_seeded = arrived is None and observer is None  # That one draws as a plain step does.
        self.anchors: dict[int, Tensor] = {}
        self.leaving: dict[int, Tensor] = {}
        self.is_cut = ends_at is not None
        # By call, how many values there were when the step was inspected, and which of them it held.
        self.expected: Mapping[Call, tuple[int, frozenset[int]]] = {}
        self.is_live = self._has_entered = arrived is None
        self._arrived = arrived or {}
        self._replayed: dict[int, Tensor] = {}
        self._to_replay, self._done = len(journal.entries), 0
        self._numbers: dict[int, tuple[int, weakref.ref[Tensor]]] = {}  # by id
        self._written: dict[int, Tensor] = {}  # tensors of the glue's own that an event wrote into
        self._calls: Counter[str] = Counter()
        self._torch_state: TorchState | None = None
        self._host_mark: tuple[int, HostState] | None = None

    def run(self, step: Callable[[], Any]) -> Any:
        """The step's result, if it ran to its end."""
        self._after_event()
        try:
            with self.active():
                result = step()
        except StageEnded:
            return None
        if self._done < self._to_replay:
            raise self._other_path("ends")
        self._before_event()
        if self._ends_at is not None:
            self._cut()
        return result

    def on_call(self, call: OpCall) -> Any:
        observer = self._observer
        if call.func in BACKWARD_PASSES:
            if transforms := running_transforms():
                raise _outside_a_block(transforms)
            raise refuse_call(
                f"training_step calls torch.autograd's {call.name}, as for a gradient penalty, and a "
                "backward pass inside the step cannot cross pipeline stages. Use PlacementStrategy or DDP "
                "instead."
            )
        if observer is not None and observer.is_draw(call):
            return observer.on_input_op(call)
        if not call.is_unit and not any(map(self._is_tracked, call.operands)):
            return call.run() if observer is None else observer.on_input_op(call)
        self._check_transforms()
        if call.is_unit:
            name = call.name.removesuffix("()")
            this = name, self._calls[name]
            self._calls[name] += 1
            if self._done >= self._to_replay and self._ends_at is not None and self._ends_at(this):
                self._before_event()
                self._cut(this)
                raise StageEnded
        return self._event(call) if observer is None else observer.on_event(call, self._event)

    def _is_tracked(self, tensor: Tensor) -> bool:
        if self._observer is not None and self._observer.tracks(tensor):
            return True
        return id(tensor) in self.model.names or self.number_of(tensor) is not None

    def _check_transforms(self) -> None:
        """What a transform wraps can be neither noted nor replayed."""
        transforms = running_transforms() if may_be_transformed() else []
        if transforms and not (set(transforms) == {"vmap"} and self.admits_vmap()):
            raise _outside_a_block(transforms)

    def admits_vmap(self) -> bool:
        return self._ends_at is None and self.is_live

    def number_of(self, tensor: Tensor) -> int | None:
        number, reference = self._numbers.get(id(tensor), (None, None))
        return number if reference is not None and reference() is tensor else None

    def _number(self, tensor: Tensor, number: int | None = None) -> int:
        if number is None:
            number = self.journal.numbered
            self.journal.numbered += 1
        self._numbers[id(tensor)] = number, weakref.ref(tensor)
        return number

    def _event(self, call: OpCall) -> Any:
        self.in_event = True
        try:
            if self._done < self._to_replay:
                result = self._replay(call.name, call.operands)
            else:
                self._before_event()
                result = self._note(call)
            self._done += 1
            self._after_event()
            return result
        finally:
            self.in_event = False

    # Executing.

    def execute(self, call: OpCall) -> Any:
        return call.run()

    def _note(self, call: OpCall) -> Any:
        if self._ends_at is None:
            return self.execute(call)
        name, operands = call.name, call.operands
        versions = {
            at: version_of(tensor)
            for at, tensor in enumerate(operands)
            if id(tensor) not in self.model.names and self.number_of(tensor) is None
        }
        result = self.execute(call)
        written = {}
        for at, version in versions.items():
            if version_of(operands[at]) != version or (name == "data=" and at == 0):
                written[at] = self.journal.numbered
                self.journal.numbered += 1
                self._written_into(operands[at], written[at])

        def stand_in(item: Any) -> tuple[Any, ...] | None:
            if not isinstance(item, Tensor | nn.Module):
                return None
            if id(item) in self.model.names:
                return ("weight" if isinstance(item, Tensor) else "module"), self.model.names[id(item)]
            if isinstance(item, nn.Module):
                return None
            for at, operand in enumerate(operands):
                if operand is item:
                    return "operand", at
            number = self.number_of(item)
            number = self._number(item) if number is None else number
            return "value", number, tuple(item.shape), item.dtype, item.is_cpu

        try:
            noted = stand_in(result) if isinstance(result, Tensor) else take_apart(result, stand_in)
        except Exception as error:
            raise uncopyable(name, error) from error
        self.journal.entries.append((name, noted, written))
        return result

    def _written_into(self, tensor: Tensor, number: int) -> None:
        whole = tensor if (base := base_of(tensor)) is None else base
        self._written[number] = whole
        self._number(whole, number)
        if whole is not tensor:
            self._number(tensor, -1)

    def _before_event(self) -> None:
        """Of those that this stage executes."""
        randomness, journal = self.model.randomness, self.journal
        if not self.is_live:
            self._enter()
            self.is_live = True
            self._seed()
            if self._observer is None:
                randomness.seed_host(journal.seed)
            elif journal.host_state is not None:
                set_host_state(journal.host_state)
        elif self._torch_state is not None and self._torch_state != randomness.of_torch():
            journal.torch_states[self._done] = self._torch_state

    def _seed(self) -> None:
        """Gives this stage and micro-batch dropout masks of their own."""
        if not self._is_seeded:
            self._is_seeded = True
            self.model.randomness.seed_torch(self.journal.seed)
            self.journal.seed = zlib.crc32(self.journal.seed.to_bytes(4, "little"))

    def _after_event(self) -> None:
        randomness, journal = self.model.randomness, self.journal
        # As early as can be, since `torch.utils.checkpoint` notes the random state before its unit's call.
        if self._done == self._to_replay and self._done not in journal.torch_states:
            self._seed()
        if self.is_live:
            if self._ends_at is not None:
                self._torch_state = randomness.of_torch()
                self._host_mark = self._host_mark or (self._done, host_state())
            return
        if self._done in journal.torch_states:
            randomness.set_torch(journal.torch_states[self._done])
        if self._done in journal.host_states:
            set_host_state(journal.host_states[self._done])
        # As early as can be, since `torch.utils.checkpoint` looks at a unit's inputs before it is called.
        if self._done == self._to_replay and not in_custom_function():
            self._enter()

    def held_values(self) -> dict[int, Tensor]:
        """The events' tensors that the user's code can still reach."""
        held = {n: ref() for n, ref in self._numbers.values() if n >= 0 and is_held(ref)}
        return {n: t for n, t in held.items() if t is not None and not isinstance(t, PlaceholderTensor)}

    def _cut(self, call: Call | None = None) -> None:
        if self._host_mark is not None and self._host_mark[1] != host_state():
            self.journal.host_states[self._host_mark[0]] = self._host_mark[1]
        if self._observer is not None:
            self.journal.host_state = host_state()
        self.leaving = self.held_values()
        count, held = self.expected.get(call, (None, ()))  # type: ignore[arg-type]
        if count == self.journal.numbered and top_saved_tensor_hooks():
            # Saved-tensor hooks hold tensors in Python too, though the step has let go of them.
            self.leaving = {number: tensor for number, tensor in self.leaving.items() if number in held}
        with no_torch_function(), torch.enable_grad():
            # The next micro-batch may write them again while they are on their way.
            self.leaving |= {number: tensor.clone() for number, tensor in self._written.items()}

    # Replaying.

    def _replay(self, name: str, operands: list[Tensor]) -> Any:
        noted_name, noted, written = self.journal.entries[self._done]
        if name != noted_name:
            raise self._other_path(f"goes on with {name}")
        for at, number in written.items():
            self._written_into(operands[at], number)

        def original(note: tuple[Any, ...]) -> Any:
            kind, key = note[:2]
            if kind != "value":
                return {"operand": operands, "weight": self.model.weights, "module": self.model.modules}[
                    kind
                ][key]  # type: ignore[index]
            if key in self._written:
                return self._written[key]
            if key not in self._replayed:
                shape, dtype, on_host = note[2:]
                device = CPU if on_host else self.model.device
                arrived = self._arrived.get(key)
                self._replayed[key] = (
                    PlaceholderTensor.of(name, shape, dtype, device) if arrived is None else arrived
                )
                self._number(self._replayed[key], key)
            return self._replayed[key]

        return original(noted) if isinstance(noted, tuple) else put_together(noted, original)

    def _enter(self) -> None:
        if self._has_entered:
            return
        self._has_entered = True
        for number, tensor in self._arrived.items():
            if number in self.journal.differentiable:
                self.anchors[number] = enter(tensor)
            if number in self._written:
                with no_torch_function(), torch.enable_grad():
                    self._written[number].copy_(tensor)
        self._arrived.clear()
        self._replayed.clear()

    def _other_path(self, here: str) -> PerfkitError:
        return refuse_call(
            f"training_step takes another path on this stage than on the one before: it {here}, where "
            f"that one ran {self.journal.entries[self._done][0]}. It must not branch on the rank, on the "
            "clock, or on what a module of another stage stores in itself."
        )


def _outside_a_block(transforms: list[str]) -> PerfkitError:
    names = ", ".join(f"torch.func.{name}" for name in dict.fromkeys(transforms))
    return refuse_call(
        f"training_step applies {names} between the model's blocks, and a transform cannot span pipeline "
        "stages. Move it into the forward of one block that holds all the layers it calls, or use "
        "PlacementStrategy."
    )


def uncopyable(name: str, error: Exception) -> PerfkitError:
    return PerfkitError(
        f"{name} returns something that cannot be copied to the next stage ({error}). Return tensors, "
        "numbers and containers of them."
    )
