"""What recompute costs the host, which is what a GPU user would feel: models whose kernels take no time.

    python benchmarks/checkpoint_host_time.py

Each model runs at half its activations, and then at the memory of a checkpoint on every block.
"""

import torch
from checkpoint_methods import INSTALLED, compare
from checkpoint_workloads import Workload, gpt2, llama, narrow_resnet


def report(title: str, work: Workload, share: float, methods: list[str]) -> float:
    """Prints each method's figures, and returns the memory of a checkpoint on every block."""
    results, ran = compare(work, share, [name for name in methods if name in INSTALLED], rounds=60)
    print(f"{title}, budget {share:.2f}")
    for name, result in results.items():
        figures = f"memory {result.memory:.2f}  time {result.time:.2f}× ({result.step_ms:.1f} ms)"
        print(f"  {name:<12} {figures}  {getattr(ran[name], 'marking', '')}")
    return results["per-block"].memory


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    sizes = {"batch_size": 2, "width": 16, "length": 16, "vocabulary": 64}
    models = {"gpt2": gpt2(**sizes), "llama": llama(**sizes), "resnet": narrow_resnet(2, width=2, pixels=8)}
    for title, work in models.items():
        least = report(title, work, 0.5, ["perfkit", "per-block", "selective", "torch_remat"])
        report(title, work, least, ["perfkit", "per-block", "torch_remat"])
