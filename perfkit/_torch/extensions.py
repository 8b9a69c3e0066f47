"""Finds the C++ extensions that Python can hand a tensor to without torch's dispatcher."""

from __future__ import annotations

import functools
import mmap
import sys
from importlib.machinery import EXTENSION_SUFFIXES

_SUFFIXES = tuple(EXTENSION_SUFFIXES)
_END_BYTES = 2**22
_plain_modules: set[str] = set()  # Each import would otherwise have thousands looked at again.


def extension_names() -> frozenset[str]:
    """Returns the names of those that are loaded. It is cheap enough to ask at every step."""
    builder = sys.modules.get("torch.utils.cpp_extension")
    built = builder.JIT_EXTENSION_VERSIONER.entries if builder else {}  # They may not be in `sys.modules`.
    versions = tuple((name, entry.version) for name, entry in built.items())
    return _names((len(sys.modules), next(reversed(sys.modules))), versions)


@functools.lru_cache(maxsize=1)
def _names(_modules: tuple[int, str], built: tuple[tuple[str, int], ...]) -> frozenset[str]:
    names = {f"{name}_v{version}" if version else name for name, version in built}
    for name in sys.modules.keys() - _plain_modules:
        path = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        # Inductor calls its kernels from an autograd Function.
        is_torchs = name.partition(".")[0] in ("torch", "functorch") or name.endswith(".kernel")
        if isinstance(path, str) and path.endswith(_SUFFIXES) and not is_torchs and _takes_tensors(path):
            names.add(name)
        elif path is not None:
            _plain_modules.add(name)
    return frozenset(names)


@functools.cache
def _takes_tensors(path: str) -> bool:
    """Whether it links to the library that turns Python's tensors into C++'s."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            # An ELF file names its libraries near its start, or near its end once it has been repaired.
            starts = {0, max(0, len(content) - _END_BYTES)}
            return any(content.find(b"torch_python", start, start + _END_BYTES) >= 0 for start in starts)
    except (OSError, ValueError):
        return False
