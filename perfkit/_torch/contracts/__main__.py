"""Runs the named modules' checks. The last line of output names the one that failed."""

import sys

from perfkit._torch.contracts import checks_of

for name in sys.argv[1:]:
    place = name
    try:
        for check in checks_of(name):
            print(place := f"{name}.{check.__name__}", flush=True)
            check()
    except Exception as error:
        print(f"{place}: {error!r:.300}")
        sys.exit(1)
