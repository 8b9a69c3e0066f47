import pytest
import torch

from perfkit.runtime.recompute import drawing
from tests.recompute.support import assert_exact, leaf


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.bool])
@pytest.mark.parametrize("p", [0.0, 1e-4, 0.5, 0.9, 1.0])
def test_masks_and_generators_end_as_torch_leaves_them(dtype, p):
    layouts = (lambda t: t, lambda t: t.t(), lambda t: t[3:], lambda t: t[:, :5])
    for layout in layouts:
        ours, theirs = (torch.full((301, 257), 1, dtype=dtype) for _ in range(2))
        our_generator, their_generator = (torch.Generator().manual_seed(3) for _ in range(2))
        drawing.bernoulli_(layout(ours), p, generator=our_generator)
        layout(theirs).bernoulli_(p, generator=their_generator)
        assert torch.equal(ours, theirs)
        assert torch.equal(our_generator.get_state(), their_generator.get_state())


def test_a_large_dropout_takes_the_quick_draw_and_stays_exact(monkeypatch):
    if not drawing.draws_as_torch_does():
        pytest.skip("this build of torch draws through MKL")
    sizes, draw = [], drawing._draw
    monkeypatch.setattr(drawing, "_draw", lambda mask, *rest: sizes.append(len(mask)) or draw(mask, *rest))

    def program():
        x = leaf(100_001)
        return torch.nn.functional.dropout(x.sin(), 0.1).square().sum(), [x]

    assert_exact(program)
    assert set(sizes) == {100_001}
