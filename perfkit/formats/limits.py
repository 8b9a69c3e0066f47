"""What a file may hold. Each limit is far above real use, so a file beyond one is refused at once."""

from perfkit.formats.sizes import MIB

MAX_FILE_BYTES = 256 * MIB
MAX_NESTING = 64
MAX_DEVICES = 1024
MAX_LAYERS = 100_000
MAX_OPS = 1_000_000  # and as many values, in a traced step or its plan
MAX_INTEGER = 2**63 - 1  # The planners count in 64 bits.
