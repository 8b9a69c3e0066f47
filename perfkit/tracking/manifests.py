"""Files that wait among a spool's artifacts, but tell the writer what to do instead of being uploaded.

There they keep their place in line: a checkpoint is marked only after it has arrived.
"""

from __future__ import annotations

from typing import Literal

from perfkit.formats.files import Document, Record

CHECKPOINTS_PATH = ".perfkit/checkpoints.json"
MODEL_PATH = ".perfkit/model.zip"  # It holds the folder `model`, and `manifest.json`.
MODEL_FOLDER, MODEL_MANIFEST = "model", "manifest.json"


class CheckpointScore(Record):
    """The value by which a `ModelCheckpoint` chose a checkpoint."""

    monitor: str
    mode: Literal["min", "max"]
    value: float


class CheckpointManifest(Document):
    """A fit's checkpoints by artifact path, each in a folder of its own. A later manifest replaces it."""

    format: str = "perfkit.checkpoints"
    version: int = 1
    kept: list[str]
    removed: list[str]  # They have dropped out of the top k.
    latest: str
    best: str | None
    best_score: CheckpointScore | None


class ModelManifest(Document):
    """What to do with a saved MLflow model."""

    format: str = "perfkit.model"
    version: int = 1
    key: str  # By it a repeated delivery finds what the first one made.
    step: int
    checkpoint: str | None  # the file's name
    registered_name: str | None
