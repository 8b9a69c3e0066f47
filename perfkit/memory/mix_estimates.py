"""Predicts a step's whole peak and added time under any mix of techniques, from the traces at hand."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from perfkit.formats.memory_plan import Mix
from perfkit.memory.budget import MemoryHeadroom
from perfkit.memory.holdings import GradientLifetime, Holdings
from perfkit.memory.step_trace import StepTrace
from perfkit.memory.techniques.step_in_backward import StepInBackward
from perfkit.microbatch.one_device import Findings
from perfkit.recompute.planning.planner import Planner, Solution
from perfkit.recompute.planning.problem import HostLink

UNTILED, TILED_AFTER_PROJECTION, TILED_WITH_PROJECTION = range(3)
Form = tuple[int | None, int]  # what a trace depends on: the rows of a micro-batch, and how much is tiled
_HOST_MS_PER_OP = 0.03  # forward and backward
_STREAMED_BYTES_PER_MS = {"cpu": 1e7}
_GPU_BYTES_PER_MS = 1e9
_RANKS_BYTES_PER_MS = (2e7, 2e6)  # between GPUs, and between CPUs


def form_of(mix: Mix) -> Form:
    loss = mix.tiled_loss
    return mix.microbatch_rows, UNTILED if loss is None else TILED_AFTER_PROJECTION + loss.includes_projection


@dataclass
class MixEstimates:
    """The traces of one batch, and what else the estimates rest on."""

    rows: int  # of the batch, or 1 if that is not evident
    trainable: Counter[str]
    gradients_stay: bool  # whatever the mix
    updates: StepInBackward | None = None
    findings: Findings | None = None
    own_share: float = 1.0  # of the optimizer's state, if that is sharded
    link: HostLink | None = None  # with all the room that the host has
    state_bytes: int = 0  # of the optimizer
    analysis_bytes: int = 0  # that finding out whether micro-batches are exact takes
    traces: dict[Form, StepTrace] = field(default_factory=dict)

    def holdings(self, mix: Mix, batch_bytes: Counter[str]) -> Holdings:
        share = 0.0 if mix.offload else self.own_share if mix.shard_optimizer else 1.0
        update_bytes = self.updates.waiting_bytes(offloads=True) if mix.offload and self.updates else None
        returns_early = mix.step_in_backward and form_of(mix)[1] == TILED_WITH_PROJECTION
        return Holdings(
            self._gradients(mix),
            self._beside(mix, batch_bytes),
            share,
            update_bytes,
            self._link(mix),
            returns_early,
        )

    def _link(self, mix: Mix) -> HostLink | None:
        if self.link is None:
            return None
        # torch rounds each block of pinned memory up to a power of two.
        room = (self.link.room_bytes - self.state_bytes * mix.offload) // 2
        return self.link._replace(room_bytes=room) if room > 0 else None

    def _gradients(self, mix: Mix) -> GradientLifetime:
        if self.gradients_stay or mix.microbatch_rows:
            return GradientLifetime()
        if mix.step_in_backward and self.updates is not None:
            return GradientLifetime("stepped", self.trainable, self.updates.waiting_bytes(mix.offload))
        return GradientLifetime("released" if mix.release_gradients else "kept", self.trainable)

    def _beside(self, mix: Mix, batch_bytes: Counter[str]) -> Counter[str]:
        """Returns what micro-batches hold: copies of the batch, their records, perhaps old gradients."""
        if not mix.microbatch_rows:
            return Counter()
        # That counts the batch twice, as the last run holds it, when the activations are gone.
        tail = self.findings.tail_bytes if self.findings else 0
        copies = {
            device: size + size * mix.microbatch_rows // self.rows for device, size in batch_bytes.items()
        }
        held = Counter(copies) + Counter(dict.fromkeys(self.trainable, tail - 2 * batch_bytes.total()))
        return held if mix.release_gradients else held + self.trainable

    def of(self, mix: Mix) -> MixEstimate:
        """Scales the nearest trace. Only one with a tiled loss knows of the loss under the other ways."""
        rows, level = form_of(mix)
        usable = [form for form in self.traces if form[1] >= level] or list(self.traces)
        nearest = min(
            usable, key=lambda form: (abs(math.log((form[0] or self.rows) / (rows or self.rows))), form[1])
        )
        return MixEstimate(self, mix, nearest)

    def step_ms(self, form: Form) -> float:
        """Returns the time of a plain forward and backward on the rows of that trace."""
        trace = self.traces[form]
        # Plain training has three products: the projection and its two gradients.
        return trace.op_ms + (
            (3 - trace.loss.products_in_forward) * trace.loss.projection_ms if trace.loss else 0
        )

    @property
    def plain_step_ms(self) -> float:
        form = max(self.traces, key=lambda form: (form[0] or self.rows, -form[1]))
        return max(0.0, self.step_ms(form)) * self.rows / (form[0] or self.rows)


class MixEstimate:
    """One mix, before recompute. Its arrays have a row for each moment and a column for each device."""

    def __init__(self, estimates: MixEstimates, mix: Mix, form: Form) -> None:
        self.mix, self.trace, self.is_traced = mix, estimates.traces[form], form == form_of(mix)
        self._estimates, self._form = estimates, form
        self._scale = (mix.microbatch_rows or estimates.rows) / (form[0] or estimates.rows)
        self.holdings = estimates.holdings(mix, self.trace.room.batch_bytes)
        self.room: MemoryHeadroom = self.trace.room.under(self.holdings)
        self.devices = self.trace.graph.devices
        self._gradient_levels = self.trace.gradient_levels(self.holdings.gradients)
        self.room.traced_peaks = self.trace.room.traced_peaks if self.is_traced else self._least_to_trace()

    def _least_to_trace(self) -> Counter[str]:
        """Returns a low guess at this form's trace, which runs each op twice and may exceed a plan."""
        trace, working = self.trace, self.trace.bytes_to_run_an_op_twice
        if trace.loss and form_of(self.mix)[1] == UNTILED:
            in_forward = trace.loss.untiled[~trace.in_backward].max(axis=0, initial=0)
            working = np.maximum(working, in_forward + trace.loss.logits.max(axis=0))
        sizes = zip(self.devices, (working * self._scale).astype(int).tolist(), strict=True)
        return Counter(dict(sizes)) + trace.room.costs.present + trace.room.batch_bytes

    def _logits(self, level: int) -> np.ndarray:
        """Returns what the loss holds if it is tiled so far. Only a tiled trace sets that apart."""
        loss = self.trace.loss
        if loss is None or level == TILED_WITH_PROJECTION:
            return np.zeros_like(self._gradient_levels)
        return loss.untiled if level == UNTILED else loss.logits

    @cached_property
    def parts(self) -> dict[str, np.ndarray]:
        growing, of_weights = self.trace.workspace_levels()
        values = self.trace.value_levels
        return {
            "gradients": self._gradient_levels,
            "activations": values["activations"] * self._scale + values["of weights"],
            "logits": self._logits(form_of(self.mix)[1]) * self._scale,
            "casts of frozen weights": values["casts"],
            "workspaces": np.maximum(growing - self._logits(self._form[1]), 0) * self._scale + of_weights,
        }

    def _peaks(self, *names: str) -> dict[str, int]:
        levels = np.sum([self.parts[name] for name in names or self.parts], axis=0)
        return self._with_analysis(
            dict(zip(self.devices, levels.max(axis=0, initial=0).tolist(), strict=True))
        )

    def _with_analysis(self, peaks: dict[str, float] | dict[str, int]) -> dict[str, int]:
        least = (
            max(self._estimates.analysis_bytes, self.room.batch_bytes.total())
            if self.mix.microbatch_rows
            else 0
        )
        return {device: int(max(peak, least)) for device, peak in peaks.items()}

    @cached_property
    def plain_peaks(self) -> dict[str, int]:
        """Each device's peak without recompute, less what `room` counts."""
        return self._peaks()

    @cached_property
    def floor_peaks(self) -> dict[str, int]:
        """No recompute plan gets below these."""
        return self._peaks("gradients", "logits", "workspaces")

    def whole_peak(self, peaks: dict[str, int]) -> int:
        return max(self.room.whole_peak(device, peak) for device, peak in peaks.items())

    def fits(self, peaks: dict[str, int], slack: float = 1.0, extra: int = 0) -> bool:
        """`slack` is the share of the activations' room that they may take, with `extra` bytes more."""
        room = self.room
        if any(peak + extra > room.hard_limit(device) for device, peak in room.traced_peaks.items()):
            return False
        return all(room.whole_peak(d, (peak + extra) / slack) <= room.ceiling(d) for d, peak in peaks.items())

    @cached_property
    def planner(self) -> Planner:
        logits = self._logits(form_of(self.mix)[1]) - self._logits(self._form[1])
        levels = self.trace.levels.plus(self._gradient_levels, logits)
        return Planner(self.trace.graph, scale=self._scale, link=self.holdings.link, levels=levels)

    @property
    def is_linked(self) -> bool:
        """Whether the step runs on devices that have a host beside them."""
        return self._estimates.link is not None

    @property
    def has_planner(self) -> bool:
        return "planner" in vars(self)

    def peaks_of(self, solution: Solution) -> dict[str, int]:
        return self._with_analysis(self.planner.device_peaks(solution))

    @property
    def count(self) -> int:
        """Of micro-batches."""
        return math.ceil(self._estimates.rows / (self.mix.microbatch_rows or self._estimates.rows))

    @cached_property
    def added_ms(self) -> dict[str, float]:
        """What each technique costs, but for recompute."""
        estimates, mix, loss = self._estimates, self.mix, self.trace.loss
        added = dict.fromkeys(mix.techniques, 0.0)
        if mix.tiled_loss and loss:
            again = (loss.passes - 1) * loss.projection_ms * mix.tiled_loss.includes_projection
            added["tiled_loss"] = (loss.forward_ms + again) * self._scale * self.count
        if mix.step_in_backward and estimates.updates:
            added["step_in_backward"] = estimates.updates.added_ms
        if mix.shard_optimizer:  # Each rank receives the weights that it has not updated.
            speed = _RANKS_BYTES_PER_MS[self.devices == ["cpu"]]
            added["shard_optimizer"] = estimates.trainable.total() * (1 - estimates.own_share) / speed
        if (
            mix.offload and estimates.updates and estimates.link
        ):  # The device waits for each copy, there and back.
            state = estimates.state_bytes * (estimates.own_share if mix.shard_optimizer else 1)
            in_buckets = estimates.updates.added_ms * (not mix.step_in_backward)
            added["offload"] = 2 * state / estimates.link.bytes_per_ms + in_buckets
        if mix.microbatch_rows:
            added["microbatches"] = self._microbatches_ms()
        return {technique: max(0.0, ms) for technique, ms in added.items()}

    @property
    def _bytes_per_ms(self) -> float:
        return min(_STREAMED_BYTES_PER_MS.get(device, _GPU_BYTES_PER_MS) for device in self.devices)

    def ms_saved_by_half_the_tiles(self, slack: float) -> float:
        """Each tile reads the projection's weight twice, and adds to its gradient. Larger ones need room."""
        loss, now = self.mix.tiled_loss, self.recompute_ms(slack)
        if loss is None or not loss.includes_projection or now is None:
            return 0.0
        then = self.recompute_ms(slack, extra=int(self.trace.workspace_levels()[0].max(initial=0)))
        if then is None:
            return 0.0
        weight_bytes = sum(4 * outputs * inputs for _, outputs, inputs in loss.projections)
        fewer = self.count * loss.tiles / (4 if loss.fused else 2)  # A fused tile is twice as large.
        return fewer * 4 * weight_bytes / self._bytes_per_ms - (then - now)

    def _microbatches_ms(self) -> float:
        """Each further one launches every op again, reads the weights twice, and adds to the gradients."""
        estimates, graph = self._estimates, self.trace.graph
        streamed = 2 * sum(weight.nbytes for weight in graph.weights) + 2 * estimates.trainable.total()
        ms = (self.count - 1) * (len(graph.ops) * _HOST_MS_PER_OP + streamed / self._bytes_per_ms)
        if self.is_traced:  # Small kernels may leave a GPU idle.
            pieces = estimates.rows / (self.mix.microbatch_rows or 1)
            ms = max(ms, pieces * estimates.step_ms(self._form) - estimates.plain_step_ms)
        is_joined = estimates.findings is not None and estimates.findings.is_joined
        return ms + is_joined * sum(op.forward_ms for op in graph.ops) * self._scale * self.count

    def recompute_ms(self, slack: float, extra: int = 0) -> float | None:
        """Returns about what the recompute costs that makes it fit, or None if none does."""
        if self.fits(self.plain_peaks, slack, extra):
            return 0.0
        if not self.fits(self.floor_peaks) or not self.fits(self.peaks_of(self.planner.least), 1, extra):
            return None
        curve = sorted((point.activation_bytes, point.ms) for point in self.planner.curve)
        room = min(self.room.for_activations(self.devices)) * slack - extra
        return float(np.interp(room, [size for size, _ in curve], [ms for _, ms in curve])) * self.count
