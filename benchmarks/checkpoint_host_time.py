"""What recompute costs the host, which is what a GPU user would feel: a GPT-2 whose kernels take no time.

python benchmarks/checkpoint_host_time.py
"""

import torch
from checkpoint_methods import compare
from checkpoint_workloads import gpt2

if __name__ == "__main__":
    torch.set_num_threads(1)
    work = gpt2(batch_size=2, width=16, length=16, vocabulary=64)
    results, _ = compare(work, 0.5, ["perfkit", "per-block", "selective"], rounds=60)
    for name, result in results.items():
        print(f"{name:<10} memory {result.memory:.2f}  time {result.time:.2f}× ({result.step_ms:.1f} ms)")
