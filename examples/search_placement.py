"""Plans a net for two small GPUs that are not here, and compares the plan with using only one."""

import json
import subprocess
import sys
from pathlib import Path

convolution = {"type": "Convolution", "filter": [3, 3, -1, 64], "strides": [1, 1, 1, 1], "padding": "SAME"}
layers = {"0": {"type": "Input", "tensor": [128, 32, 32, 3]}}
layers |= {str(at): {**convolution, "parents": [str(at - 1)]} for at in range(1, 13)}
gpu = {"type": "gpu", "peak_gflops": 14000, "memory": 0.3, "mem_bandwidth": 900}
files = {
    "net.json": {"name": "twelve convolutions", "layers": layers},
    "devices.json": {
        "devices": [{**gpu, "neighbours": [{"device": 1 - at, "comm_channel": at}]} for at in (0, 1)],
        "comm_channels": [{"bandwidth": 128, "latency_ms": 0.01}] * 2,
    },
    "config.json": {"net_path": "net.json", "device_graph_path": "devices.json"},
    "one_gpu.json": dict.fromkeys(layers, 0),
}
for name, content in files.items():
    Path(name).write_text(json.dumps(content, indent=1))

for command in ("place config.json --output plan.json", "simulate config.json one_gpu.json plan.json"):
    subprocess.run([sys.executable, "-m", "perfkit", *command.split()], check=True)
