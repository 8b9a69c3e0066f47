"""Makes `state_dict`, `load_state_dict` and `deepcopy` act on the whole model, while it is shared out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from perfkit.core.source_lines import refuse_call
from perfkit.distributed.control_group import ControlGroup, Status
from perfkit.distributed.lost_weights import RefusesLostWeights, WeightsLost
from perfkit.pipeline.runtime.remote_parameter import RemoteParameter, is_remote
from perfkit.pipeline.runtime.weights import StageWeights

READER_WAIT_S = 60.0


class StateDicts:
    """All ranks must ask alike, except within `serving`, where any rank may ask alone."""

    def __init__(
        self, weights: StageWeights, control: ControlGroup, is_shared_out: Callable[[], bool]
    ) -> None:
        self._weights, self._control, self._is_shared_out = weights, control, is_shared_out
        self._outermost: tuple[nn.Module, str] | None = None  # whose `state_dict` is running, and its prefix
        self._fetched: dict[str, Tensor] = {}
        self._is_off = self._is_serving = False
        self._hooks = ExitStack()

    def add_hooks(self) -> None:
        """Once the model is built."""
        for module in self._weights.model.modules():
            self._hooks.enter_context(module.register_state_dict_pre_hook(_Hook(self._fetch, refuses=True)))
            self._hooks.enter_context(module.register_state_dict_post_hook(_Hook(self._fill_in)))
            self._hooks.enter_context(module.register_load_state_dict_pre_hook(_leave_to_holders))

    def close(self) -> None:
        self._hooks.close()

    @contextmanager
    def off(self) -> Iterator[None]:
        before, self._is_off = self._is_off, True
        try:
            yield
        finally:
            self._is_off = before

    @property
    def _applies(self) -> bool:
        weights = self._weights
        is_elsewhere = self._is_off or weights.is_in_step or weights.is_lending or weights.joint_run
        return not is_elsewhere and weights.group.size > 1 and self._is_shared_out()

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Around a hook that all ranks run. At its end, each waits to send what another may ask for."""
        if self._is_serving or not self._applies:
            yield
            return
        self._control.barrier()
        self._weights.agree_on_buffers()
        self._is_serving, self._weights.fetch = True, self._ask
        try:
            yield
            self.serve()
        finally:
            self._is_serving, self._weights.fetch = False, None

    def serve(self) -> None:
        """Also before any other collective within `serving`, which a rank that asks would never reach."""
        if self._weights.joint_run:  # There, no rank asks in this way.
            return
        while self._is_serving and Status.READS_WEIGHTS in self._control.exchange(Status.NONE):
            self._weights.send_copies(())

    def _ask(self, names: Iterable[str]) -> dict[str, Tensor]:
        try:
            union = self._control.exchange(Status.READS_WEIGHTS, None if self._is_serving else READER_WAIT_S)
        except TimeoutError:
            union = Status.BUSY
        if Status.BUSY in union:
            raise refuse_call(
                f"Rank {self._control.rank} calls state_dict() while another rank of the pipeline, which "
                "holds a part of the weights, does not. Call it on every rank, or in a hook at the start or "
                "end of an epoch, where one rank may call it alone."
            )
        return self._weights.send_copies(names)

    def _fetch(self, module: nn.Module, prefix: str, keep_vars: bool) -> None:
        if self._outermost is not None and len(prefix) > len(self._outermost[1]):
            return
        self._outermost, self._fetched = None, {}
        if self._weights.joint_run:
            self._weights.joint_run.need_buffers()
        if self._applies:
            remote = [
                parameter for parameter in module.parameters() if isinstance(parameter, RemoteParameter)
            ]
            if copies := [parameter for parameter in remote if id(parameter) not in self._weights.by_id]:
                raise WeightsLost(f"The copy of {copies[0].remote_info.name}")
            self._fetched = self._ask(parameter.remote_info.name for parameter in remote)
            self._outermost = module, prefix

    def _fill_in(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        if self._outermost is None:
            return
        for name, parameter in module.named_parameters(prefix.removesuffix("."), False, False):
            if isinstance(parameter, RemoteParameter) and name in state:
                state[name] = self._fetched[parameter.remote_info.name]
        if self._outermost == (module, prefix):
            self._outermost, self._fetched = None, {}


class _Hook:
    """A copy of a module has no ranks to ask, so its `state_dict` is refused if a weight is remote."""

    def __init__(self, hook: Callable[..., None] | None = None, refuses: bool = False) -> None:
        self._hook, self._refuses = hook, refuses

    def __call__(self, *args: Any) -> None:
        if self._hook is not None:
            self._hook(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return (RefusesLostWeights, (is_remote,)) if self._refuses else (_Hook, ())


def _leave_to_holders(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A remote weight is loaded from itself, which passes the check of its shape and does nothing."""
    for name, parameter in module.named_parameters(prefix.removesuffix("."), False, False):
        if not isinstance(parameter, RemoteParameter) or (store := parameter.remote_info.store) is None:
            continue
        # On loan, it is remote on its holder too. In a joint run or in a step, all ranks make the same calls.
        is_elsewhere = store.is_open and not (store.is_lending or store.joint_run or store.is_in_step)
        if is_elsewhere and getattr(state.get(name), "shape", ()) == parameter.remote_info.shape:
            state[name] = parameter
