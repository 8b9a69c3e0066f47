"""Files and arguments as people save and type them give the clean result, or name the cause."""

import json
import os
import threading
from pathlib import Path

import pytest
import torch

from perfkit import PerfkitError, PlacementStrategy, load_plan
from perfkit.core import devices
from perfkit.formats.sizes import parse_share, parse_size
from perfkit.placement import request
from tests.support.readers import JSON_SAMPLES, READERS, SAMPLES


def read(sample, content):
    path = Path("mine" + Path(sample).suffix)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return READERS[sample](path)


def data_of(sample):
    return json.loads((SAMPLES / sample).read_bytes())


def with_numbers_as(change, data):
    if isinstance(data, dict):
        return {key: with_numbers_as(change, item) for key, item in data.items()}
    if isinstance(data, list):
        return [with_numbers_as(change, item) for item in data]
    return change(data) if type(data) in (int, float) else data


@pytest.mark.parametrize("sample", READERS)
def test_other_encodings_and_line_ends_read_the_same(sample):
    text = (SAMPLES / sample).read_text("utf-8")
    clean = read(sample, text.encode())
    for encoding in ("utf-8-sig", "utf-16", "utf-16-be"):
        assert read(sample, f" \n{text}\n\n".replace("\n", " \r\n").encode(encoding)) == clean, encoding
    with pytest.raises(PerfkitError, match=r"mine\..*Save it as UTF-8"):
        read(sample, text.encode() + "é".encode("cp1252"))


# A layer's own options in a bench config stay as typed until the layer is built: see tests/bench.
@pytest.mark.parametrize("sample", [name for name in JSON_SAMPLES if not name.startswith("bench-")])
def test_numbers_in_quotes_read_the_same(sample):
    data = data_of(sample)
    assert read(sample, with_numbers_as(lambda number: f" {number} ", data)) == read(sample, data)


@pytest.mark.parametrize("sample", JSON_SAMPLES)
def test_a_field_in_another_case_or_with_a_stray_space_is_never_passed_over(sample):
    data = data_of(sample)
    clean = read(sample, data)
    for field in data:
        for typed in (field.title(), field + " "):
            try:
                result = read(sample, {typed if key == field else key: item for key, item in data.items()})
            except PerfkitError as error:
                assert "mine.json" in str(error) and typed in str(error), typed
            else:
                assert result == clean, typed


@pytest.mark.parametrize("sample", [name for name in JSON_SAMPLES if "version" in data_of(name)])
def test_a_newer_format_says_so(sample):
    with pytest.raises(PerfkitError, match=r"mine\.json.*version 99 is newer.*Upgrade perfkit"):
        read(sample, data_of(sample) | {"version": 99, "field of the future": 1})


def test_true_is_no_device_index():
    with pytest.raises(PerfkitError, match="drop: true is not a number"):
        read("placement.json", data_of("placement.json") | {"drop": True})


@pytest.mark.parametrize(
    ("typed", "message"),
    [("40", "ambiguous"), (40, "ambiguous"), ("6G", "not a size"), ("6,5 GB", "not a size"), (0, "positive")],
)
def test_a_doubtful_size_is_refused(typed, message):
    with pytest.raises(PerfkitError, match=message):
        parse_size(typed, "max_memory")


@pytest.mark.parametrize(
    ("typed", "message"), [("40", "ambiguous"), ("0,4", "not a share"), ("140%", "out of range")]
)
def test_a_doubtful_share_is_refused(typed, message):
    with pytest.raises(PerfkitError, match=message):
        parse_share(typed, "budget")


def test_device_names(monkeypatch):
    gpus = [torch.device("cuda", index) for index in range(2)]
    monkeypatch.setattr(devices, "_count", {"cuda": 2, "cpu": 1}.get)
    for module in (devices, request):
        monkeypatch.setattr(module, "accelerators", lambda: gpus)

    for typed in ("cuda:1", "CUDA:1", " cuda:1 ", "1", 1, gpus[1]):
        assert devices.parse_device(typed, "device") == gpus[1]
        assert PlacementStrategy({"": typed}).root_device == gpus[1]
    assert PlacementStrategy({"": "0"}, devices=["CPU", "cuda"]).root_device == torch.device("cpu")
    for typed in ("cuda:2", "cuda:128", "cuda:256", "gpu:0", "cuda 0", "2", "-1", True):
        with pytest.raises(PerfkitError, match="no device"):
            PlacementStrategy({"": typed})


def test_saving_keeps_a_link_and_writes_into_a_pipe():
    plan, received = load_plan(SAMPLES / "placement-plan-v1.json"), []
    Path("latest.json").symlink_to("plan.json")
    plan.save("latest.json")
    assert Path("latest.json").is_symlink() and load_plan("plan.json") == plan

    os.mkfifo("pipe")
    reader = threading.Thread(target=lambda: received.append(load_plan("pipe")), daemon=True)
    reader.start()
    plan.save("pipe")
    reader.join(60)
    assert Path("pipe").is_fifo() and received == [plan]
