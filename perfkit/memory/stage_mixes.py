"""`MemoryBudget` in a pipeline: recompute for each stage, and a tiled loss in the last."""

from __future__ import annotations

from perfkit.memory.stages import StageMemory


class StageMixes(StageMemory):
    """`MemoryBudget` during one fit under `PipelineStrategy`."""
