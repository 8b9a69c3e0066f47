"""Groups the traced step into layers: an op that can be split, with the ops that keep its layout.

Whatever cannot be split goes into fixed layers, of the op "other", which always run data parallel.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from math import prod

from perfkit.errors import PerfkitError
from perfkit.formats.graph import Op, Operand, StepGraph
from perfkit.formats.kernel import Kernel
from perfkit.formats.parallel_plan import LayerKey
from perfkit.layer_parallel.planning import aten


@dataclass(frozen=True)
class Input:
    """A tensor that a layer reads from the layer at index `source`."""

    source: int
    shape: tuple[int, ...] = ()  # as its reader sees it; empty where only the order matters
    itemsize: int = 4
    needs_gradient: bool = True


@dataclass(frozen=True)
class TracedOp:
    """An op known only from the trace. Figures are for the whole batch, or for all of a layer's weights."""

    name: str
    ms: float
    flops: float
    traffic: float
    on_weights: bool = False


@dataclass
class SplittableLayer:
    """One op that can be split with the ops that keep its layout, or a run of ops that cannot be."""

    key: LayerKey
    inputs: list[Input] = field(default_factory=list)
    shape: tuple[int, ...] = ()  # of its output
    kernels: list[Kernel] = field(default_factory=list)  # its head first
    traced: list[TracedOp] = field(default_factory=list)
    weight_bytes: int = 0  # trainable
    batch_norms: int = 0  # that take statistics over the batch

    @property
    def op(self) -> str:
        return self.key[1]

    @property
    def is_fixed(self) -> bool:
        return self.op == "other"


@dataclass
class Network:
    """A step as layers, in the order that they run.

    The first holds the batch, the last the loss, and both are fixed.
    """

    model: str
    input_shapes: list[list[int]]
    batch_size: int
    layers: list[SplittableLayer]


def layers_of(step: StepGraph, batch_size: int | None = None) -> Network:
    """Groups a traced step. `batch_size` is over all devices, and by default the traced one."""
    traced_size = next((shape[0] for shape in step.input_shapes if shape), 0)
    if not traced_size:
        raise PerfkitError(
            f"The batch of {step.model} has no samples to divide. Give it a tensor of samples."
        )
    if step.ops and not any(op.operands for op in step.ops):
        raise PerfkitError(f"This graph of {step.model} lacks its ops' operands. Trace the model again.")
    size = batch_size or traced_size
    grouping = _Grouping(step, traced_size, size)
    for index, op in enumerate(step.ops):
        grouping.add(index, op)
    shapes = [[size, *shape[1:]] if shape[:1] == [traced_size] else shape for shape in step.input_shapes]
    return Network(step.model, shapes, size, grouping.finish())


class _Grouping:
    def __init__(self, step: StepGraph, traced_size: int, batch_size: int) -> None:
        self._step, self._traced_size, self._batch_size = step, traced_size, batch_size
        self._calls: Counter[tuple[str, str]] = Counter()
        self._layers: list[SplittableLayer] = []
        self._made: dict[int | None, list[int]] = defaultdict(list)
        for index, value in enumerate(step.values):
            self._made[value.op].append(index)
        # Only what descends from the batch has a layer.
        self._layer_of = dict.fromkeys(self._made[None], self._begin("", "other", []))
        self._casts: dict[int, int] = {}  # a value that is a cast weight, to that weight
        self._work_on_weights: dict[int, list[Op]] = {}  # what made each value without the batch
        self._masks: set[int] = set()
        self._counted_weights: set[int] = set()
        self._readers = self._count_readers()

    def _count_readers(self) -> Counter[int | None]:
        readers: Counter[int | None] = Counter()
        for index, op in enumerate(self._step.ops):
            if op.name == "_to_copy" and len(op.weights) == 1:
                self._casts |= dict.fromkeys(self._made[index], op.weights[0])
            else:
                readers.update(map(self._weight_of, op.operands))
        return readers

    def _weight_of(self, operand: Operand) -> int | None:
        return operand.weight if operand.value is None else self._casts.get(operand.value, operand.weight)

    def add(self, index: int, op: Op) -> None:
        made = self._made[index]
        flowing = [operand for operand in op.operands if operand.value in self._layer_of]
        earlier = [done for value in op.inputs for done in self._work_on_weights.pop(value, ())]
        if not flowing:
            self._work_on_weights |= {value: [*earlier, op] for value in made[:1]}
            return
        kind = aten.head_kind(op)
        if op.name == "ones_like" and index == len(self._step.ops) - 1:
            return  # backward's first gradient
        at = self._follow(op, flowing, made) if kind in (None, "add") else None
        if at is None and kind and made:
            at = self._head(op, kind, flowing, self._step.values[made[0]].shape)
        if at is None:
            at = self._fixed(op, flowing, made)
        if kind:
            self._calls[op.module, kind] += 1
        layer = self._layers[at]
        layer.traced += [self._traced(done, [], on_weights=True) for done in earlier]
        layer.batch_norms += aten.takes_batch_statistics(op)
        weights = {weight for done in (*earlier, op) for weight in done.weights} - self._counted_weights
        self._counted_weights |= weights
        layer.weight_bytes += sum(
            w.nbytes for w in map(self._step.weights.__getitem__, weights) if w.trainable
        )
        self._layer_of |= dict.fromkeys(made, at)

    def _begin(self, module: str, op: str, inputs: list[Input]) -> int:
        self._layers.append(
            SplittableLayer((module, op, self._calls[module, op]), list(dict.fromkeys(inputs)))
        )
        self._calls[module, op] += op == "other"  # The rest are counted by op, split or not, as at run time.
        return len(self._layers) - 1

    def _source(self, operand: Operand) -> int:
        assert operand.value is not None
        return self._layer_of[operand.value]

    def _whole(self, shape: list[int]) -> tuple[int, ...]:
        """At the planned batch size; empty if the first dimension is not the batch."""
        return (self._batch_size, *shape[1:]) if shape[:1] == [self._traced_size] else ()

    def _keeps_layout(self, operand: Operand) -> bool:
        """Whether it is its layer's output as it stands, or flattened."""
        layer = self._layers[self._source(operand)]
        flat = (*layer.shape[:1], prod(layer.shape[1:]))
        return not layer.is_fixed and self._whole(operand.shape) in (layer.shape, flat)

    def _follow(self, op: Op, flowing: list[Operand], made: list[int]) -> int | None:
        at = self._source(flowing[0])
        layer = self._layers[at]
        if any(self._source(operand) != at or not self._keeps_layout(operand) for operand in flowing):
            return None
        if op.name == "empty_like" or (op.name != "bernoulli_" and self._masks.intersection(op.inputs)):
            # On CPU, dropout is four ops around a mask. The one that draws it stands for all.
            self._masks.update(made if op.name != "mul" else ())
            return at
        if aten.is_batch_norm(op):
            if self._whole(flowing[0].shape) != layer.shape or not self._owns_weights(op, flowing):
                return None
        elif any(prod(operand.shape) > 1 for operand in op.operands if operand not in flowing):
            return None
        kernel = aten.layout_preserving_kernel(op, layer.shape, flowing[0])
        if kernel is None:
            return None
        self._masks.update(made if op.name == "bernoulli_" else ())
        layer.kernels.append(kernel)
        return at

    def _owns_weights(self, op: Op, flowing: list[Operand]) -> bool:
        """Its other operands are its module's weights, and nothing else reads them."""
        for weight in (self._weight_of(operand) for operand in op.operands if operand not in flowing):
            if weight is None or self._readers[weight] > 1:
                return False
            if [name.rpartition(".")[0] for name in self._step.weights[weight].names] != [op.module]:
                return False
        return True

    def _head(self, op: Op, kind: str, flowing: list[Operand], output: list[int]) -> int | None:
        shapes = [self._whole(operand.shape) for operand in flowing]
        shape = self._whole(output)
        if any(len(each) not in (2, 4) for each in (shape, *shapes)) or not all(shape):
            return None
        if len(flowing) != (len(op.operands) if kind in ("add", "cat") else 1):
            return None
        kernel = (
            aten.head(op, kind, shapes[0], shape, flowing[0]) if self._owns_weights(op, flowing) else None
        )
        if kernel is None:
            return None
        inputs = []
        for operand, seen in zip(flowing, shapes, strict=True):
            source = self._source(operand)
            if not self._layers[source].is_fixed and not self._keeps_layout(operand):
                source = self._begin(op.module, "other", [self._input_of_fixed(operand)])  # for the view
            inputs.append(Input(source, seen, operand.itemsize, operand.needs_gradient))
        at = self._begin(op.module, kind, inputs)
        self._layers[at].shape, self._layers[at].kernels = shape, [kernel]
        return at

    def _input_of_fixed(self, operand: Operand) -> Input:
        source = self._source(operand)
        return Input(source, self._layers[source].shape, operand.itemsize, operand.needs_gradient)

    def _fixed(self, op: Op, flowing: list[Operand], made: list[int]) -> int:
        # The batch is there from the start, in the layout that this op needs.
        later = [operand for operand in flowing if self._source(operand)] or flowing
        at, *others = {self._source(operand) for operand in later}
        if others or not self._layers[at].is_fixed:
            at = self._begin(op.module, "other", [self._input_of_fixed(operand) for operand in later])
        self._layers[at].traced.append(self._traced(op, made))
        return at

    def _traced(self, op: Op, made: list[int], on_weights: bool = False) -> TracedOp:
        scale = 1.0 if on_weights else self._batch_size / self._traced_size
        passes = 3 if op.backward_ms else 1
        nbytes = sum(prod(o.shape) * o.itemsize for o in op.operands if on_weights or o.value is not None)
        nbytes += sum(self._step.values[value].nbytes for value in made)
        ms = op.forward_ms + op.backward_ms
        return TracedOp(op.name, ms * scale, op.flops * passes * scale, nbytes * passes * scale, on_weights)

    def finish(self) -> list[SplittableLayer]:
        read = [each for layer in self._layers for each in layer.inputs]
        for source, count in Counter(each.source for each in read if each.needs_gradient).items():
            layer = self._layers[source]
            if not layer.is_fixed:  # Autograd adds up its readers' gradients.
                layer.kernels += [Kernel("add_", layer.shape, layer.kernels[0].dtype)] * (count - 1)
        unread = sorted(set(range(len(self._layers))) - {each.source for each in read})
        if len(unread) > 1 or len(self._layers) == 1 or not self._layers[-1].is_fixed:
            self._begin("", "other", [Input(source) for source in unread])
        return self._layers
