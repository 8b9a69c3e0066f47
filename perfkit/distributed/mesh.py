"""`Mesh`: the job's ranks as rows that each hold one copy of the model."""

from __future__ import annotations

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from perfkit.distributed.group import Group


class Mesh:
    """This rank's groups in a grid of ranks. All ranks make it together, and close it together.

    A `row` holds one replica. A `column` has the ranks that hold the same part of each replica.
    """

    def __init__(self, device: torch.device, timeout: timedelta, rows: int) -> None:
        self.row, self.column = Group.mesh(device, timeout, rows)
        self.world = self.row if rows == 1 else Group(device, timeout)
        # Each has a process group of its own, so that its messages cannot pair with the column's others.
        self.for_gradients = self.column.form_group(range(rows), "gradients" if rows > 1 else "")
        self.for_user = self.column.form_group(range(rows), "user" if rows > 1 else "")
        if rows > 1 and not self.column.uses_gloo:  # NCCL connects at the first use, which blocks the host.
            dist.all_reduce(torch.zeros(1, device=device), group=self.for_gradients)

    @property
    def is_talking(self) -> bool:
        return self.row.is_talking or self.column.is_talking or self.world.is_talking

    def as_device_mesh(self) -> DeviceMesh:
        """Returns torch's view of the same process groups."""
        grid = torch.arange(self.world.size, device="cpu").view(self.column.size, self.row.size)
        groups = [self.column.tensors, self.row.tensors]
        return DeviceMesh.from_group(groups, self.row.device.type, grid, mesh_dim_names=("replica", "stage"))

    def close(self, after_failure: bool = False) -> None:
        if dist.is_initialized():
            for group in (self.world, self.column, self.row):
                group.close(after_failure)
