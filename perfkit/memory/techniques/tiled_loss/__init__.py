"""Runs the ops between a wide projection and the loss a few rows at a time, with no copy of the logits.

The projection returns a tensor with no data, which stands for a formula of its rows. Each row-wise op on it,
in forward and in backward, only extends the formula. Autograd's graph is plain training's.

    projection ─▶ logits ─▶ log_softmax ─▶ nll_loss       computed, a tile at a time
        ▲            ╰── formulas ──╯          │
        ╰── log_softmax_backward ◀── nll_loss_backward    formulas, until the projection's backward reads them

Any other op gets the real values. `projections.py` is the way in, `rules.py` has the row-wise ops,
`deferred.py` the tensor, `rows.py` the formulas, and `fused.py` the short way for a plain cross-entropy.
"""
