"""Runs an unchanged training step in micro-batches, with the result of the whole batch.

The step runs on each micro-batch, and once more on the whole batch. That last run computes no layer:

    micro-batch 0   layers ─▶ sums, or rows ─┐
    micro-batch 1   layers ─▶ sums, or rows ─┼─ joined
                                             ▼
    whole batch     layers (replayed) ─▶   tail ─▶ loss, logs, state
                                             │
    each micro-batch's backward ◀── its share of the gradient

The *tail* is every op in which samples meet, and all that depends on one. `analysis` learns which ops those
are, `recording` keeps what they read, and `whole_batch` runs them and checks the rest.
`learning` changes the rules when a batch breaks them. A pipeline drives these, and so does `one_device`.
"""
