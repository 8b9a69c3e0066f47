"""Takes updates of weights from other weights, such as a teacher's, out of `training_step`.

Left in the step, such an update would need both models in one stage. So every run of the step only notes it.
Each rank first *scouts* the step, by a replay that computes nothing, and the updates then run once, in
a joint run: before the batch if the step has not used their weights yet, and otherwise after it.
"""

from __future__ import annotations

import copy
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from perfkit._torch.tensors import no_torch_function, tree_leaves, tree_map, tree_map_only
from perfkit.core.oom import is_out_of_memory
from perfkit.core.trees import tensors_in
from perfkit.distributed.process_groups import is_lost_contact
from perfkit.distributed.skeleton import fresh_copy
from perfkit.errors import PerfkitError
from perfkit.microbatch.events import ModelView, OpCall, PlaceholderTensor, real_value
from perfkit.microbatch.state import ModuleState
from perfkit.pipeline import inspection
from perfkit.pipeline.probe import Probe
from perfkit.pipeline.runtime import tensor_ops
from perfkit.pipeline.runtime.executor import Journal, StageExecutor
from perfkit.pipeline.runtime.joint_run import jointly
from perfkit.pipeline.shared_model import SharedModel
from perfkit.trainer import user_code
from perfkit.trainer.step_hooks import Order, Point, StepHooks

_ARITHMETIC = frozenset(
    {"mul", "add", "sub", "div", "neg", "lerp", "addcmul", "addcdiv", "clone", "copy", "data="}
    | {"rsub", "rmul", "radd", "truediv", "imul", "iadd", "isub", "itruediv"}
)
_CONVERSIONS = frozenset({"to", "float", "double", "type_as"})
Proceed = Callable[[OpCall], Any]


class _CannotMove(PerfkitError):
    """The step needs an update to happen just where it is."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"training_step updates weights from other weights, and {cause}, so PipelineStrategy cannot do "
            "that before or after the stages run. Move the update to on_train_batch_end."
        )


class _Term(NamedTuple):
    """A weight, or an op that has not run, whose arguments hold other terms."""

    weight: str | None
    call: OpCall | None = None
    versions: tuple[tuple[str, int], ...] = ()  # the weights that the op reads, and their writes until then

    def sources(self) -> set[str]:
        return {self.weight} if self.weight else {name for name, _ in self.versions}


class _Box:
    """Keeps a term whole inside a tree of arguments."""

    def __init__(self, term: _Term) -> None:
        self.term = term


class _Update(NamedTuple):
    term: _Term
    is_early: bool


class _Run:
    """Notes the updates in one run of the step, and passes every other op on."""

    def __init__(self, with_buffers: bool) -> None:
        self._with_buffers = with_buffers
        self.updates: list[_Update] = []
        self.read_by_glue: set[str] = set()
        self._terms: dict[int, tuple[_Term, weakref.ref[Tensor]]] = {}
        self._made: dict[int, weakref.ref[Tensor]] = {}  # by events, and so different in each micro-batch
        self._versions: Counter[str] = Counter()
        # What has been read and written by the step's events, and by the updates that wait for its end.
        self._read, self._written, self._late_read, self._late_written = (set[str]() for _ in range(4))
        self._in_a_graph: set[str] = set()

    def __call__(self, view: ModelView, call: OpCall, proceed: Proceed) -> Any:
        terms = [self._term_of(view, tensor) for tensor in call.operands]
        if any(terms) and not call.is_unit:
            if call.name == "requires_grad":
                return call.run()
            if self._is_alias(call) and terms[0] is not None:
                return self._handle(terms[0], call.operands[0].shape, call.operands[0].dtype, view)
            if self._is_arithmetic(call, terms):
                results = [self._note(view, each) for each in tensor_ops.single_calls(call)]
                return results if tensor_ops.is_foreach(call) else results[0]
        return self._pass_on(view, call, proceed)

    def _term_of(self, view: ModelView, tensor: Tensor) -> _Term | None:
        if (name := view.names.get(id(tensor))) is not None:
            return _Term(name) if self._with_buffers or isinstance(tensor, nn.Parameter) else None
        term, reference = self._terms.get(id(tensor), (None, None))
        return term if reference is not None and reference() is tensor else None

    def _handle(self, term: _Term, shape: Any, dtype: torch.dtype, view: ModelView) -> Tensor:
        handle = PlaceholderTensor.of("an update of the weights", shape, dtype, view.device)
        self._terms[id(handle)] = term, weakref.ref(handle)
        return handle

    def _is_made(self, tensor: Tensor) -> bool:
        return id(tensor) in self._made and self._made[id(tensor)]() is tensor

    def _is_alias(self, call: OpCall) -> bool:
        first = call.operands[0]
        if call.name not in _CONVERSIONS or (first.requires_grad and torch.is_grad_enabled()):
            return call.name in tensor_ops.ALIASES
        with no_torch_function():
            empty = tensor_ops.with_operands(call, {id(t): _like(t, 0) for t in call.operands})
            return empty.run() is empty.operands[0]

    def _is_arithmetic(self, call: OpCall, terms: list[_Term | None]) -> bool:
        if call.name.removeprefix("_foreach").strip("_") not in _ARITHMETIC or "out" in call.kwargs:
            return False
        needs_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.operands)
        if (needs_graph and call.name != "data=") or (
            tensor_ops.target_of(call) is not None and not terms[0]
        ):
            return False
        others = [tensor for tensor, term in zip(call.operands, terms, strict=True) if term is None]
        return all(type(t) is Tensor and t.numel() == 1 and not self._is_made(t) for t in others)

    def _note(self, view: ModelView, call: OpCall) -> Any:
        terms = {id(t): term for t in call.operands if (term := self._term_of(view, t)) is not None}
        for term in terms.values():
            self._check_is_fresh(term)
        sources = {name for term in terms.values() for name in term.sources()}
        args, kwargs = tree_map_only(
            Tensor, lambda t: _Box(terms[id(t)]) if id(t) in terms else t.clone(), (call.args, call.kwargs)
        )
        versions = tuple((name, self._versions[name]) for name in sorted(sources))
        term = _Term(None, OpCall(call.name, call.func, args, kwargs, []), versions)
        if (target := tensor_ops.target_of(call)) is None:
            with no_torch_function():
                small = tensor_ops.with_operands(call, {id(t): _like(t, 1) for t in call.operands}).run()
            shape = max((tensor.shape for tensor in call.operands), key=lambda s: (s.numel(), len(s)))
            return self._handle(term, shape, tensors_in(small)[0].dtype, view)
        if (weight := terms[id(target)].weight) is None:  # It writes a result of its own.
            self._terms[id(target)] = term, weakref.ref(target)
        else:
            self._add_update(term, weight, sources)
        return tensor_ops.result_of_write(call)

    def _add_update(self, term: _Term, weight: str, sources: set[str]) -> None:
        is_used = weight in self._read or weight in self._late_read
        is_early = (
            not is_used and sources.isdisjoint(self._written) and sources.isdisjoint(self._late_written)
        )
        if not is_early:
            if weight in self._in_a_graph:
                raise _CannotMove(f"backward would use the new value of {weight}")
            self._late_read |= sources
            self._late_written.add(weight)
        self._versions[weight] += 1
        self.updates.append(_Update(term, is_early))

    def _check_is_fresh(self, term: _Term) -> None:
        for name, version in term.versions:
            if self._versions[name] != version:
                raise _CannotMove(f"uses an earlier value of {name}")

    def _pass_on(self, view: ModelView, call: OpCall, proceed: Proceed) -> Any:
        def run(each: OpCall) -> Any:
            return self._pass_on(view, each, proceed)

        real, written = {}, set[str]()
        for tensor in call.operands:
            if id(tensor) not in view.names and (term := self._term_of(view, tensor)) is not None:
                self._check_is_fresh(term)
                with torch.no_grad():
                    real[id(tensor)] = _evaluate(term, view, run)
                if tensor is tensor_ops.target_of(call):
                    if term.weight is None:
                        raise _CannotMove(f"writes a result of them with {call.name}")
                    written.add(term.weight)
        call = tensor_ops.with_operands(call, real)
        read = {view.names[id(t)] for t in call.operands if id(t) in view.names}
        written |= read if tensor_ops.target_of(call) is not None else set()
        self.read_by_glue |= read
        if (unit := view.units.get(call.name.removesuffix("()")) if call.is_unit else None) is not None:
            read |= {view.names[id(tensor)] for tensor in (*unit.parameters(), *unit.buffers())}
            training = (module for module in unit.modules() if module.training)
            written = {view.names[id(b)] for module in training for b in module.buffers(recurse=False)}
        if clash := (read & self._late_written) | (written & self._late_read):
            raise _CannotMove(f"uses {min(clash)} both before and after the update")
        self._read |= read
        self._written |= written
        self._versions.update(written)
        if torch.is_grad_enabled():
            self._in_a_graph |= {name for name in read if view.weights[name].requires_grad}
        result = proceed(call)
        if read or any(map(self._is_made, call.operands)):
            self._made.update((id(t), weakref.ref(t)) for t in (*tensors_in(result), *call.operands[:1]))
        return result

    def check_nothing_escaped(self) -> None:
        if any(reference() is not None for _, reference in self._terms.values()):
            raise _CannotMove("keeps a tensor that it made of them")


def _like(tensor: Tensor, size: int) -> Tensor:
    return torch.ones((size,) * min(tensor.dim(), 1), dtype=tensor.dtype, device=tensor.device)


def _evaluate(term: _Term, view: ModelView, run: Proceed, *, is_update: bool = False) -> Any:
    if term.call is None:
        weight = view.weights[term.weight or ""]
        return weight if is_update else run(OpCall.of("detach", Tensor.detach, (weight,)))
    name, func, *arguments, _ = term.call

    def value(item: Any) -> Any:
        return _evaluate(item.term, view, run, is_update=is_update) if isinstance(item, _Box) else item

    call = OpCall.of(name, func, *tree_map(value, tuple(arguments)))
    result, target = run(call), tensor_ops.target_of(call)
    return target if target is not None else result[0] if tensor_ops.is_foreach(call) else result


def _described(item: Any) -> Hashable:
    """Returns what two runs of the step must agree on."""
    if isinstance(item, _Box):
        item = item.term
    if isinstance(item, _Term):
        call = item.call
        return (call and (call.name, *map(_described, tree_leaves((call.args, call.kwargs))))) or item.weight
    return item.item() if isinstance(item, Tensor) else item


class _Replay(StageExecutor):
    """Runs the step with every event taken from a journal."""

    def execute(self, call: OpCall) -> Any:
        raise LookupError(call.name)


class StepUpdates:
    """One fit's. It does nothing unless the step's code looks as if it made such updates."""

    def __init__(self, model: SharedModel) -> None:
        self._model, self._with_buffers = model, True
        self._run: _Run | None = None
        self._last = _Run(True)
        self._expected: list[Hashable] | None = None
        self._scouted: tuple[Any, Journal] | None = None  # a batch, and the step's events on it

    def plan(self, batch: Any, rest: tuple[Any, ...]) -> None:
        """Collective. Takes the updates out of the step, unless it needs them where they are."""
        model, step = self._model, self._model.step
        names = user_code.mentions(model.module.training_step, model.module)
        if model.group.size == 1 or not (user_code.blends_weights(names) or "load_state_dict" in names):
            return
        for self._with_buffers in (True, False):
            model.step, model.filter = self._noting(step), self._filter
            try:
                self._probe(batch, rest)
                return
            except Exception as error:  # The step's own errors come again without this.
                if is_out_of_memory(error) or is_lost_contact(error):
                    raise
                model.step, model.filter = step, None

    def _filter(self, view: ModelView, call: OpCall, proceed: Proceed) -> Any:
        return proceed(call) if self._run is None else self._run(view, call, proceed)

    def _noting(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def noting(*args: Any) -> Any:
            self._run = self._last = run = _Run(self._with_buffers)
            try:
                output = step(*args)
            finally:
                self._run = None
            run.check_nothing_escaped()
            if self._expected is not None and _description(run) != self._expected:
                raise _CannotMove("that update depends on the batch or on random numbers")
            return output

        return noting

    def _probe(self, batch: Any, rest: tuple[Any, ...]) -> None:
        """Scouts by a dry run, for which all weights are lent."""
        model, self._scouted = self._model, None
        with inspection.dry_run(model):
            probe = Probe(model.view(), model.weights)
            probe.run(inspection.step_on(model, batch, rest))
        targets = {name for update in self._last.updates for name in update.term.sources()}
        counters = {name for name in targets if not isinstance(model.view().weights[name], nn.Parameter)}
        if counters.isdisjoint(self._last.read_by_glue):  # A replay would give their old values.
            self._scouted = fresh_copy(batch), probe.journal

    def _replay(self, batch: Any, journal: Journal, rest: tuple[Any, ...]) -> None:
        model = self._model
        state = ModuleState(model.glue, None, restorable=True)
        try:
            with StepHooks(model.trainer, Order.DRY_RUN) as hooks, model.randomness.forked(), model.in_step():
                hooks.on(Point.MODULE_LOG, lambda _, name, value, *args, **kwargs: real_value(value))
                _Replay(model.view(), copy.copy(journal), {}).run(inspection.step_on(model, batch, rest))
        finally:
            state.rewind()
            state.close()

    @contextmanager
    def around_batch(self, batch: Any, rest: tuple[Any, ...]) -> Iterator[None]:
        """Collective. Makes the step's updates, before and after its stages run."""
        if self._model.filter is None:
            yield
            return
        is_scouted = False
        if self._scouted is not None:
            with suppress(Exception):  # The step has taken another path.
                self._replay(*self._scouted, rest)
                is_scouted = True
        if not is_scouted:
            self._probe(batch, rest)
        updates, self._expected = self._last.updates, _description(self._last)
        try:
            self._apply([update.term for update in updates if update.is_early])
            yield
        finally:
            self._expected = None
        self._apply([update.term for update in updates if not update.is_early])

    def _apply(self, terms: list[_Term]) -> None:
        if not terms:
            return
        weights, view = self._model.weights, self._model.view()
        if any(not isinstance(view.weights[name], nn.Parameter) for term in terms for name in term.sources()):
            weights.agree_on_buffers()
            view = self._model.view()
        with torch.no_grad(), jointly(weights, "training_step"):
            for term in terms:
                _evaluate(term, view, _run_update, is_update=True)


def _description(run: _Run) -> list[Hashable]:
    with no_torch_function():
        return [(_described(update.term), update.is_early) for update in run.updates]


def _run_update(call: OpCall) -> Any:
    if call.name == "data=":  # The descriptor's own method would go past the joint run.
        call.args[0].data = call.args[1]
        return None
    return call.run()
