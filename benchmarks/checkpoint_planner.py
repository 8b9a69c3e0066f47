"""How long planning takes on real traces of about 700 and 10,000 ops, beside the best whole stretches.

python benchmarks/checkpoint_planner.py
"""

import math
import time

from checkpoint_workloads import Workload, gpt2, workload

from perfkit.recompute.planning.planner import Planner
from perfkit.recompute.planning.segments import segment_plans
from perfkit.recompute.tracer import trace_step


def report(name: str, work: Workload, share: float) -> None:
    graph = trace_step(work.model, lambda: work.loss(work.model, *work.batch), work.batch)
    start = time.perf_counter()
    planner = Planner(graph)
    limit = int(share * planner.plain.activation_bytes)
    found = planner.solve(limit)
    seconds = time.perf_counter() - start
    stretches = [planner.solution(states) for states in segment_plans(planner.problem)]
    peer_ms = min((plan.ms for plan in stretches if plan.activation_bytes <= limit), default=math.inf)
    print(
        f"{name}: {len(graph.ops)} ops, planned in {seconds:.1f} s with the whole curve; at {share} of the "
        f"memory it recomputes for {found.ms:.0f} ms, and whole stretches for {peer_ms:.0f} ms"
    )


if __name__ == "__main__":
    report("warm-up, which compiles the search", workload("resnet18", 2, pixels=64), 0.9)
    report("densenet121", workload("densenet121", 2), 0.3)
    report("gpt2, 228 layers", gpt2(2, width=64, length=128, vocabulary=64, layers=228), 0.3)
