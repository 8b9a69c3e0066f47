"""Which split each layer gets, from a plan or from a user's mapping, checked against the model."""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn

from perfkit.errors import PerfkitError
from perfkit.formats.names import lineage, nearest_names
from perfkit.formats.parallel_plan import By, LayerKey, ParallelPlan, Split

_CONVOLUTIONS = nn.Conv1d | nn.Conv2d | nn.Conv3d
_POOLINGS = nn.MaxPool2d | nn.AvgPool2d | nn.AdaptiveAvgPool2d | nn.AdaptiveMaxPool2d
_LAYOUT_PRESERVING = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.Dropout, nn.Flatten, nn.Identity, nn.ReLU, nn.ReLU6),
    *(nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU, nn.Mish, nn.Sigmoid, nn.Tanh, nn.Softplus),
    *(nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid),
)


class SplitChoices:
    """The split of each layer that the user or a plan named. Any other layer keeps its input's layout."""

    def __init__(
        self, layers: Mapping[LayerKey, Split] | None = None, modules: Mapping[str, Split] | None = None
    ) -> None:
        self._layers, self.modules = dict(layers or {}), dict(modules or {})
        self.layout_preserving: dict[str, Split] = {}

    @classmethod
    def from_plan(cls, plan: ParallelPlan, model: nn.Module, world: int) -> SplitChoices:
        if plan.devices != world:
            raise PerfkitError(
                f"The plan is for {plan.devices} devices, and the trainer has {world}. Give "
                f'Trainer(devices={plan.devices}), or plan="auto".'
            )
        layers = {layer.key: layer.split for layer in plan.layers if layer.op != "other"}
        modules = dict(model.named_modules())
        for (name, op, _), split in layers.items():
            module = _find(name, modules, f"The plan, made for {plan.model},")
            if op in ("conv", "linear"):
                _check(name, module, split)
        return cls(layers)

    @classmethod
    def from_mapping(cls, mapping: Mapping[str, By], model: nn.Module, world: int) -> SplitChoices:
        modules = dict(model.named_modules(remove_duplicate=False))
        paths = {id(module): path for path, module in model.named_modules()}
        choices = cls()
        for name, by in mapping.items():
            module = _find(name, modules, "The mapping")
            split = Split(by="single") if by == "single" or world == 1 else Split(by=by, devices=world)
            _check(name, module, split)
            if choices.modules.setdefault(path := paths[id(module)], split) != split:
                raise PerfkitError(f"{name!r} and {path!r} are one module, with two splits. Name it once.")
            if isinstance(module, _LAYOUT_PRESERVING):
                choices.layout_preserving[path] = split
        return choices

    def split_of(self, key: LayerKey) -> Split | None:
        """Returns a layer's split, if it has one. Sums and concatenations inherit none from a mapping."""
        if not self.modules or key[1] in ("add", "cat"):
            return self._layers.get(key)
        return next((self.modules[name] for name in lineage(key[0]) if name in self.modules), None)


def can_split(split: Split, dims: int, groups: int = 1) -> bool:
    """Whether a layer whose input has `dims` dimensions can take the split."""
    if split.by in ("height", "width"):
        return dims > 2 + (split.by == "width")
    if groups > 1 and split.by in ("filter", "channel"):
        return split.by == "filter" and groups % split.devices == 0
    return True


def _find(name: str, modules: Mapping[str, nn.Module], source: str) -> nn.Module:
    if name not in modules:
        raise PerfkitError(
            f"{source} names the module {name!r}, which {type(modules['']).__name__} does not have. "
            f"The nearest are {nearest_names(name, modules)}."
        )
    return modules[name]


def _check(name: str, module: nn.Module, split: Split) -> None:
    refused = f'{name!r}, a {type(module).__name__}, cannot be split by "{split.by}"'
    if isinstance(module, nn.Linear | _CONVOLUTIONS):
        dims, groups = 2 + len(getattr(module, "kernel_size", ())), getattr(module, "groups", 1)
        if not can_split(split, dims):
            raise PerfkitError(f'{refused}, which its input lacks. Give "filter", "channel" or "sample".')
        if not can_split(split, dims, groups):
            raise PerfkitError(
                f'{refused} over {split.devices} ranks, as it has {groups} groups. Give "sample" or '
                '"height", or "filter" where the groups divide evenly.'
            )
    elif split.by != "sample" and split.devices + (split.by == "single") > 1:
        is_torchs = type(module).__module__.startswith("torch.nn")
        is_leaf = isinstance(module, nn.MultiheadAttention) or next(module.children(), None) is None
        if is_torchs and is_leaf and not isinstance(module, (_POOLINGS, *_LAYOUT_PRESERVING)):
            raise PerfkitError(
                f"{refused}. Convolutions, linear layers, 2-d pooling, BatchNorm and activations can. "
                "Leave it out, and each rank runs it on its own samples."
            )
