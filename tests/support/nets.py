"""Small nets and device graphs in Exprimo's formats."""

import json
from pathlib import Path

from perfkit.formats.device_graph import DeviceGraph
from perfkit.formats.run_config import SharedOptions, SimulatorOptions
from perfkit.placement.exprimo.net import Net
from perfkit.placement.planning.problem import PlacementProblem


def convolution(parents, channels, size=3, stride=1):
    geometry = {"filter": [size, size, -1, channels], "strides": [1, stride, stride, 1], "padding": "SAME"}
    return {"type": "Convolution", "parents": parents, **geometry}


BRANCHY = {
    "name": "branchy",
    "layers": {
        "data": {"type": "Input", "tensor": [1, 16, 16, 3], "parents": []},
        "stem": convolution(["data"], 9, stride=2),
        "mix": {
            "type": "Block",
            "parents": ["stem"],
            "endpoint": "join",
            "layers": {
                "left": convolution([], 4, size=5),
                "right": convolution([], 5),
                "join": {"type": "Concatenate", "parents": ["left", "right"], "dim": 3},
            },
        },
        "sum": {"type": "Elementwise", "parents": ["mix", "stem"]},
        "pool": {
            "type": "Pooling",
            "parents": ["sum"],
            "ksize": [1, 3, 3, 1],
            "strides": [1, 2, 2, 1],
            "padding": "SAME",
        },
        "scores": {"type": "InnerProduct", "parents": ["pool"], "num_outputs": 10},
        "softmax": {"type": "Softmax", "parents": ["scores"]},
    },
}


def device_graph(count=3, memory=1.0, **channel):
    """A slow CPU, then GPUs. Each sends on a channel of its own."""

    def device(index):
        kind = (
            {"type": "gpu", "peak_gflops": 100, "memory": memory}
            if index
            else {"type": "cpu", "peak_gflops": 10, "memory": 8}
        )
        links = [{"device": other, "comm_channel": index} for other in range(count) if other != index]
        return {**kind, "mem_bandwidth": 100, "neighbours": links}

    return {
        "devices": [device(index) for index in range(count)],
        "comm_channels": [{"bandwidth": 128, **channel}] * count,
    }


def problem(net=BRANCHY, devices=None, shared=None, **options):
    hardware = DeviceGraph.model_validate(devices or device_graph())
    files = Net.from_data(net, "net.json"), hardware
    return PlacementProblem.of_net(*files, SimulatorOptions(**options), SharedOptions(**shared or {}))


def write(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(data))
    return str(path)


def write_config(net=BRANCHY, devices=None, arguments=None, **fields):
    paths = {
        "net_path": write("net.json", net),
        "device_graph_path": write("devices.json", devices or device_graph()),
    }
    return write("config.json", {**paths, "optimizer_args": arguments or {}, **fields})
