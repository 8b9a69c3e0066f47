"""The internals of copy-on-write storages."""

from __future__ import annotations

from perfkit._torch.release import private

# True from a lazy clone on, until any code asks for the storage's address in order to write.
is_copy_on_write = private("torch._C:_is_cow_tensor")
