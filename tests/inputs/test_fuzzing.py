"""However a file is damaged, reading it gives a result or a `PerfkitError`.

FUZZ_EXAMPLES=2000 searches for longer.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from perfkit import PerfkitError
from perfkit.core.devices import parse_device
from perfkit.formats.sizes import parse_share, parse_size
from perfkit.memory.budget import Budget
from tests.support.readers import JSON_SAMPLES, READERS, SAMPLES

seeded = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 60)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
NUMBERS = [0, 1, 2, 3, -1, 7, 0.5, 1e-320, 1e308, 2**31, 2**62, 2**63, 10**400, float("nan"), float("inf")]
TEXTS = ["", " ", "1", "9" * 400, "\0", "\ud800", "~nobody-at-all/x", "a/b", "mix", "cpu", "Block", "Input"]
JUNK = st.sampled_from([*NUMBERS, *TEXTS, None, True, [], {}, [0], [[]], [1, 1, 1, 1], ["drop"], {"": 0}])


def damage(data, draw):
    """Replaces, removes, renames or repeats one entry, at any depth."""
    key = draw(st.sampled_from(list(data) if isinstance(data, dict) else range(len(data))))
    if data[key] and isinstance(data[key], dict | list) and draw(st.integers(0, 4)):
        return damage(data[key], draw)
    how = draw(st.sampled_from(["replace", "replace", "replace", "remove", "rename or repeat"]))
    if how == "replace":
        data[key] = json.loads(json.dumps(draw(JUNK)))
    elif how == "remove":
        del data[key]
    elif isinstance(data, dict):
        data[draw(st.sampled_from([key.upper(), key + " ", *TEXTS]))] = data.pop(key)
    else:
        data.append(data[key])


def read_or_refuse(sample, content):
    path = Path("damaged" + Path(sample).suffix)
    path.write_bytes(content)
    with suppress(PerfkitError):
        repr(READERS[sample](path))


@pytest.mark.slow
@pytest.mark.parametrize("sample", JSON_SAMPLES)
@seeded
@given(st.data())
def test_damaged_fields(sample, data):
    content = json.loads((SAMPLES / sample).read_bytes())
    for _ in range(data.draw(st.integers(1, 2))):
        damage(content, data.draw)
    read_or_refuse(sample, json.dumps(content).encode())


@pytest.mark.slow
@pytest.mark.parametrize("sample", ["checkpoint-plan-v1.json", "net.json", "small.prof"])
@seeded
@given(st.data())
def test_damaged_bytes(sample, data):
    content = (SAMPLES / sample).read_bytes()
    at = data.draw(st.integers(0, len(content)))
    inserted = data.draw(st.binary(max_size=4) | JUNK.map(lambda junk: json.dumps(junk).encode()))
    read_or_refuse(sample, content[:at] + inserted + content[at + data.draw(st.integers(0, 6)) :])


@seeded
@given(JUNK | st.floats() | st.text("0123456789.,e-%: gGiBbmcpu²", max_size=8))
def test_any_size_share_or_device_name(typed):
    with suppress(PerfkitError):
        assert parse_size(typed, "size") >= 1
    with suppress(PerfkitError):
        assert 0 < parse_share(typed, "share") <= 1
    with suppress(PerfkitError):
        str(Budget.parse(typed, None)), str(Budget.parse(None, typed))
    with suppress(PerfkitError):
        parse_device(typed, "device")
