"""Runs pipeline_speed.py as two nodes, in two new network namespaces that are joined only to each other.

    sudo python benchmarks/pipeline_two_hosts.py [the options of pipeline_speed.py]

It needs Linux and iproute2.
"""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

HOSTS = [f"perfkit-{os.getpid()}-{node}" for node in range(2)]
ADDRESSES, LINK = ["10.77.0.1", "10.77.0.2"], "stages"


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


def main():
    command = [sys.executable, Path(__file__).with_name("pipeline_speed.py"), "--nodes", "2", *sys.argv[1:]]
    job = {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": LINK}
    job["OMP_NUM_THREADS"] = "1"  # Lightning would give each host every core, and these share them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the namespaces are deleted
    with ExitStack() as undo:
        for host in HOSTS:
            ip(f"netns add {host}")
            undo.callback(ip, f"netns delete {host}")
        ip(f"-n {HOSTS[0]} link add {LINK} type veth peer name {LINK} netns {HOSTS[1]}")
        for host, address in zip(HOSTS, ADDRESSES, strict=True):
            ip(f"-n {host} address add {address}/30 dev {LINK}")
            ip(f"-n {host} link set {LINK} up")
            ip(f"-n {host} link set lo up")
        nodes = []
        for rank, host in enumerate(HOSTS):
            environment = {**os.environ, **job, "NODE_RANK": str(rank)}
            nodes.append(subprocess.Popen(["ip", "netns", "exec", host, *command], env=environment))
            undo.callback(nodes[-1].kill)
        sys.exit(any(node.wait() for node in nodes))


if __name__ == "__main__":
    main()
