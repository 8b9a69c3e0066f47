"""A file beyond a limit is refused before anything is made of it."""

from pathlib import Path

import pytest

from perfkit import PerfkitError, load_plan
from perfkit.formats.limits import MAX_DEVICES, MAX_FILE_BYTES, MAX_INTEGER, MAX_LAYERS, MAX_NESTING, MAX_OPS
from tests.inputs.test_as_people_write import data_of, read


def numbered(count, entry):
    return dict.fromkeys(map(str, range(count)), entry)


@pytest.mark.parametrize(
    ("sample", "field", "limit"),
    [
        ("device-graph-v1.json", "devices", MAX_DEVICES),
        ("placement-plan-v1.json", "devices", MAX_DEVICES),
        ("step-graph-v1.json", "devices", MAX_DEVICES),
        ("placement-plan-v1.json", "placement", MAX_LAYERS),
        ("net.json", "layers", MAX_LAYERS),
        pytest.param("parallel-plan-v1.json", "layers", MAX_LAYERS, marks=pytest.mark.slow),
        pytest.param("step-graph-v1.json", "ops", MAX_OPS, marks=pytest.mark.slow),
    ],
)
def test_too_many_entries(sample, field, limit):
    data = data_of(sample)
    data[field] = numbered(limit + 1, 0) if isinstance(data[field], dict) else [0] * (limit + 1)
    with pytest.raises(PerfkitError, match=rf"mine\.json: {field}: .*limit of {limit:,}"):
        read(sample, data)


@pytest.mark.parametrize("depth", [MAX_NESTING + 2, 100_000])
def test_too_deep(depth):
    with pytest.raises(PerfkitError, match=f"limit of {MAX_NESTING} levels"):
        read("net.json", b"[" * depth + b"]" * depth)


def test_too_large_a_number():
    with pytest.raises(PerfkitError, match=f"activation_bytes: .*limit of {MAX_INTEGER:,}"):
        read("checkpoint-plan-v1.json", data_of("checkpoint-plan-v1.json") | {"activation_bytes": 2**63})


def test_too_large_a_file():
    with Path("weights.ckpt").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(PerfkitError, match=r"weights\.ckpt: larger than the limit of 256"):
        load_plan("weights.ckpt")
