"""What a pipeline warns of."""

from __future__ import annotations


def counts_stages(ranks: int) -> str:
    return (
        f"Under PipelineStrategy, trainer.world_size ({ranks}) counts stages' ranks and not copies of the "
        "model: all ranks work on the same batch. Do not scale the learning rate or divide the data by it."
    )


def whole_on(rank: int) -> str:
    return (
        f"Rank {rank} holds nearly all the weights, because its stage reads those of other stages, as when a "
        "module is called twice or the loss penalises every weight. The results are right, but it saves "
        "no memory."
    )
