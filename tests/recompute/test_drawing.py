import pytest
import torch

from perfkit.recompute import drawing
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


@pytest.mark.parametrize("words_before", [0, 1, 2, 311, 622, 623, 624, 625])
def test_a_draw_may_begin_and_end_anywhere_in_the_generators_block(words_before):
    if not drawing.draws_as_torch_does():
        pytest.skip("this build of torch draws through MKL")
    for size in (1, 2, 311, 312, 313, 1247, 1248, 1249, 2496, 5000):
        generators = [torch.Generator().manual_seed(size) for _ in range(2)]
        for generator in generators:
            torch.randn(1, generator=generator)  # It leaves a spare normal in the state.
            torch.rand(words_before + 622, generator=generator)
        ours = drawing._draw(torch.empty(size), 0.3, generators[0])
        assert torch.equal(ours, torch.empty(size).bernoulli_(0.3, generator=generators[1]))
        assert torch.equal(*(generator.get_state() for generator in generators))
