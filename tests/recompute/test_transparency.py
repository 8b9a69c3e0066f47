"""Recording must not change any result merely by being on."""

import contextlib
import itertools
import json

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from perfkit._torch.release import RELEASE
from perfkit.recompute import mode_workarounds
from perfkit.recompute.recording import pause_recording
from perfkit.recompute.tape import Decisions, ModulePaths, Tape
from tests.recompute.support import NO_MODULES, recording
from tests.support.forked import forked_python


def recorded():
    return recording(Tape(ModulePaths(NO_MODULES), Decisions({}, frozenset())))


class AnyMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@torch.library.custom_op("perfkit_tests::project", mutates_args=())
def project(x: torch.Tensor) -> torch.Tensor:
    return x @ x.T


def under_autocast(op):
    def run(x):
        with torch.autocast("cpu"):
            return op(x)

    return run


CHANGED_BY_A_MODE = {
    "matmul": lambda x: x.view(32, 2, 64) @ x[None, :, :3],
    "svdvals": torch.linalg.svdvals,
    "eigvalsh": lambda x: torch.linalg.eigvalsh(x + x.T),
    "bilinear": under_autocast(lambda x: F.bilinear(x[:, :8], x[:, :8], x.view(64, 8, 8))),
    "pinv": under_autocast(torch.linalg.pinv),
    "custom op": under_autocast(project),
}


@pytest.mark.parametrize("name", CHANGED_BY_A_MODE)
def test_results_that_a_mode_changes_are_mended(name):
    op, x = CHANGED_BY_A_MODE[name], torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    plain = op(x)
    with recorded():
        mended = op(x)
    assert mended.dtype == plain.dtype and torch.equal(mended, plain)
    with AnyMode():
        unmended = op(x)
    if unmended.dtype == plain.dtype and torch.equal(unmended, plain):
        pytest.skip("on this processor, a mode changes nothing here")


def outputs_and_gradients(op, sample, autocast, context):
    torch.default_generator.manual_seed(0)
    with torch.autocast("cpu", enabled=autocast), context():
        outputs = [
            out
            for out in tree_leaves(op(sample.input, *sample.args, **sample.kwargs))
            if torch.is_tensor(out)
        ]
    roots = [out for out in outputs if out.requires_grad]
    leaves = [t for t in tree_leaves((sample.input, sample.args)) if torch.is_tensor(t) and t.requires_grad]
    ones = [torch.ones_like(root) for root in roots]
    gradients = torch.autograd.grad(roots, leaves, ones, allow_unused=True) if roots and leaves else ()
    return [t.detach() for t in (*outputs, *gradients) if t is not None and t.layout is torch.strided]


def same(first, second):
    pairs = zip(first, second, strict=True)
    return all(a.dtype == b.dtype and ((a == b) | (a.isnan() & b.isnan())).all() for a, b in pairs)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_torchs_own_op_samples_are_unchanged():
    """This fails when a torch release needs another mend. Its samples set global flags, so it runs apart."""
    assert json.loads(forked_python("-m", __name__).stdout.splitlines()[-1]) == []


def changed_ops():
    from torch.testing._internal.common_methods_invocations import op_db

    changed, compared = set(), 0
    usable = [op for op in op_db if "empty" not in op.name and torch.float32 in op.supported_dtypes("cpu")]
    if RELEASE < (2, 14):  # It gives other bits from one plain call to the next.
        usable = [op for op in usable if op.name != "linalg.lstsq"]
    for op, gradients in itertools.product(usable, (False, True)):
        # `sample_inputs` would walk the call stack for each sample, which takes minutes in all.
        samples = op.sample_inputs_func(op, "cpu", torch.float32, gradients and op.supports_autograd)
        plain = []
        for sample in itertools.islice(samples, 4):
            # Not every op runs on a CPU, or under autocast.
            with contextlib.suppress(RuntimeError, AssertionError):
                plain.append(
                    (sample, outputs_and_gradients(op.op, sample, gradients, contextlib.nullcontext))
                )
        compared += len(plain)
        with mode_workarounds.with_workarounds(
            mode_workarounds.ALL_OPS, pause_recording
        ):  # once, for all of the samples
            differing = [
                (sample, expected)
                for sample, expected in plain
                if not same(expected, outputs_and_gradients(op.op, sample, gradients, recorded))
            ]
        for sample, expected in differing:
            again = outputs_and_gradients(op.op, sample, gradients, contextlib.nullcontext)
            changed |= {op.name} if same(expected, again) else set()
    assert compared > 3000
    return sorted(changed)


if __name__ == "__main__":
    print(json.dumps(changed_ops()))
