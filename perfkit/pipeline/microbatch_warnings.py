"""What a pipeline warns of."""

from __future__ import annotations


def whole_on(rank: int) -> str:
    return (
        f"Rank {rank} holds nearly all the weights, because its stage reads those of other stages, as when a "
        "module is called twice or the loss penalises every weight. The results are right, but it saves "
        "no memory."
    )


def own_gradients(hook: str) -> str:
    return (
        f"{hook} sees only the gradients of this rank's stages. self.clip_gradients and clip_grad_norm_ use "
        "the whole model's norm, but a norm or a test of your own covers just this rank's part."
    )


def foreign_optimizer(name: str) -> str:
    return (
        f"Each rank's {name} sees only its own stages' weights. That changes nothing if it updates each "
        "weight by itself, as torch's optimizers do. A statistic over all weights would cover one rank's."
    )
