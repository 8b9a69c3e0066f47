"""A first dry run on a few rows, which keeps nothing, to learn what the step does in little memory."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from perfkit._torch.autograd import in_backward, saved_by, wrap_backward
from perfkit._torch.compiler import never_compiled, on_compiling
from perfkit._torch.dispatch import OpOverload, TransparentMode
from perfkit._torch.distributed import COLLECTIVE_NAMESPACES
from perfkit._torch.tensors import no_dispatch, sparse_parts
from perfkit.core.saved_hooks import lift_for_transforms
from perfkit.core.storages import dense, distinct_storages, storages_of
from perfkit.core.trees import tensors_among, tensors_in
from perfkit.memory.techniques.gradient_watch import GradientWatch
from perfkit.memory.techniques.tiled_loss.contents import Tiling
from perfkit.memory.techniques.tiled_loss.projections import DeferredProjections, Site
from perfkit.patches import Patches
from perfkit.recompute import ops
from perfkit.recompute.lean_tracer import filler
from perfkit.recompute.saved_tensors import nodes_under
from perfkit.recompute.tape import ModulePaths

_SMALL_BYTES = 4096
_TILES = 64  # A batch of one row is surveyed whole, and that must take less than any plan.
_COPIES_OF_LOGITS = 2  # that a tiled loss saves at the least
_LEAST_SHARE = 0.02  # of what the step saves. Smaller logits are not worth tiling.


class _Forgotten(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    nbytes: int  # 0 if its storage was saved before


class _Watch(TransparentMode):
    def __init__(self, note: Callable[[Any, Any, Any], None]) -> None:
        super().__init__()
        self._note = note

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(func, OpOverload):
            self._note(func, (args, kwargs), result)
        return result


class Survey:
    """Watches one dry run. Its sizes are for the rows of that run."""

    def __init__(
        self, model: nn.Module, batch: Any, exact: bool = False, tiles_projections: bool = True
    ) -> None:
        self._saved_bytes = self._largest_bytes = 0
        self._largest_result_bytes = 0  # without an op's further outputs, such as an LSTM's workspace
        self._cast_bytes = 0  # saved, and made from weights alone
        self._casts: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self.saved_by_functions = Counter[str]()  # by the name of the custom Function
        self.sparse_gradients = Counter[int]()  # bytes, by the weight's id
        self.communicates = self.compiles = self.has_backward = False
        self.gradient_reader: str | None = None  # where the step reads a weight's `.grad`
        self.late_weights: set[int] = (
            set()
        )  # ids. Backward reads them, or adds to them, once they seem whole.
        self._batch = weakref.WeakSet(distinct_storages(tensors_in(batch)))  # Its few rows are views of all.
        self._model, self._tiles_projections = model, tiles_projections
        self._tiling = Tiling(exact, self._count_deferred, _TILES)
        self._deferred_bytes = self._most_deferred_bytes = 0
        self._weights = {id(s): weight for weight in model.parameters() for s in storages_of(weight)}
        self._paths, self._saved_in = ModulePaths(model), Counter[str]()
        self._accumulated: set[int] = set()
        self._saved: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    @property
    def kind(self) -> type:
        return Survey

    def projections(self) -> DeferredProjections:
        """Defers every product that widens its rows, to see which of them end in the loss."""
        wants = lambda site, nbytes: self._tiles_projections if site[1] > site[2] else None  # noqa: E731
        return DeferredProjections(self._tiling, wants)

    def peak_guess(self, scale: float, is_tiled: bool) -> float:
        """Returns a generous guess at the activation peak without recompute, on `scale` times the rows."""
        tiled = set(self.loss_sites()) if is_tiled else set()
        logits = sum(each.nbytes for each in self._tiling.logits if each.site in tiled)
        deferred = max(logits, self._most_deferred_bytes - _COPIES_OF_LOGITS * logits)
        return self._cast_bytes + scale * (self._saved_bytes + deferred + 4 * self._largest_bytes)

    def bytes_for_one_of(self, modules: Iterable[str]) -> int:
        """Returns about what the largest of these, or the untiled loss, holds in its forward and backward."""
        saved = max(map(self._saved_in.__getitem__, modules), default=0)
        logits = max((each.nbytes for each in self._tiling.logits), default=0)
        inside = saved + self._largest_bytes + 2 * self._largest_result_bytes
        return max(inside, 3 * logits, self._most_deferred_bytes)

    @property
    def has_rounded(self) -> bool:
        """Whether an op on the way to the loss rounds otherwise in tiles."""
        return any(each.is_rounded for each in self._tiling.logits if each.site in self.loss_sites())

    @property
    def can_fuse(self) -> bool:
        """Whether the loss is one cross-entropy of one projection."""
        sites = self.loss_sites()
        return [each.can_be_fused for each in self._tiling.logits if each.site in sites] == [True]

    def loss_sites(self) -> list[Site]:
        found = self._tiling.logits
        spoilt = {each.site for each in found if each.is_needed_whole or not each.is_reduced}
        large = (each for each in found if each.nbytes >= _LEAST_SHARE * self._saved_bytes)
        return sorted({each.site for each in large} - spoilt)

    def why_no_loss_site(self) -> str:
        if any(each.is_reduced and each.is_needed_whole for each in self._tiling.logits):
            rounding = ", or one whose tiles would round otherwise" if self._tiling.exact else ""
            return f"the loss runs an op on the logits that does not work row by row{rounding}"
        return "no large projection leads to the loss by row-wise ops"

    def __enter__(self) -> Survey:
        hooks = torch.autograd.graph.saved_tensors_hooks(never_compiled(self._pack), never_compiled(_unpack))
        with ExitStack() as stack:
            stack.callback((patches := Patches()).undo)
            lift_for_transforms(hooks, patches)
            wrap_backward(patches, self._run_backward)
            stack.enter_context(on_compiling(self._note_compiling))
            stack.enter_context(GradientWatch(self._note_reader)).watch(self._model.parameters())
            for weight in self._model.parameters():
                if weight.requires_grad and weight.is_leaf:
                    stack.enter_context(weight.register_post_accumulate_grad_hook(self._note_accumulated))
            stack.enter_context(hooks)
            stack.enter_context(_Watch(self._note_op))
            self._open = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.close()

    def optimizer_step(self) -> AbstractContextManager[None]:
        return nullcontext()

    @contextmanager
    def closure(self, optimizer: Optimizer) -> Iterator[None]:
        yield

    def _count_deferred(self, device: str, change: int) -> None:
        self._deferred_bytes += change
        self._most_deferred_bytes = max(self._most_deferred_bytes, self._deferred_bytes)

    def _note_compiling(self, *_: Any) -> None:
        self.compiles = True

    def _note_reader(self, place: str) -> None:
        self.gradient_reader = self.gradient_reader or place

    def _note_accumulated(self, weight: Tensor) -> None:
        (self.late_weights if id(weight) in self._accumulated else self._accumulated).add(id(weight))
        if weight.grad is not None and weight.grad.is_sparse:
            self.sparse_gradients[id(weight)] += sum(part.nbytes for part in sparse_parts(weight.grad))

    def _note_op(self, func: Any, arguments: Any, result: Any) -> None:
        self.communicates |= func.namespace in COLLECTIVE_NAMESPACES
        read = [storage for tensor in tensors_among(arguments) for storage in storages_of(tensor)]
        if in_backward():
            weights = {id(self._weights[id(storage)]) for storage in read if id(storage) in self._weights}
            self.late_weights |= weights & self._accumulated
        elif not ops.describe(func).is_view:
            made = [s for tensor in tensors_among([result]) for s in storages_of(tensor) if s not in read]
            if read and all(id(storage) in self._weights or storage in self._casts for storage in read):
                self._casts.update(made)
            elif made:
                self._largest_bytes = max(self._largest_bytes, sum(storage.nbytes() for storage in made))
                self._largest_result_bytes = max(self._largest_result_bytes, made[0].nbytes())

    def _pack(self, tensor: Tensor) -> Any:
        storage = tensor.untyped_storage() if dense(tensor) is tensor else None
        if storage is not None and id(storage) not in self._weights and storage not in self._batch:
            nbytes = 0 if storage in self._saved else storage.nbytes()
            self._saved.add(storage)
            self._cast_bytes += nbytes * (storage in self._casts)
            self._saved_bytes += (of_rows := nbytes * (storage not in self._casts))
            self._saved_in.update(dict.fromkeys(self._paths.running(), of_rows))
            if tensor.is_floating_point() and storage.nbytes() > _SMALL_BYTES:
                return _Forgotten(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, nbytes)
        with no_dispatch() if storage is not None else nullcontext():
            return tensor if tensor.is_leaf else tensor.detach()

    def _run_backward(self, run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        if not in_backward():
            self.has_backward = True
            self._accumulated.clear()
            for node in nodes_under(roots):
                if isinstance(node, torch.autograd.function.BackwardCFunction):
                    nbytes = sum(held.nbytes for held in saved_by(node) if type(held) is _Forgotten)
                    self.saved_by_functions[type(node).__name__.removesuffix("Backward")] += nbytes
        return run(roots, *args, **kwargs)


def _unpack(packed: Any) -> Tensor:
    if type(packed) is not _Forgotten:
        return packed
    count = 1 + sum((size - 1) * stride for size, stride in zip(packed.shape, packed.stride, strict=True))
    return filler(max(count, 1), packed.dtype, packed.device).as_strided(packed.shape, packed.stride)
