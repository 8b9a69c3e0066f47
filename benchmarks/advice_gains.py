"""Follows each piece of the profiler's advice for speed, and prints the gain beside the prediction.

    python benchmarks/advice_gains.py

The scripts are those of the tests, which check the advice for memory, validation and saving.
"""

import logging
import statistics
import sys
import warnings
from pathlib import Path

import torch

RUNS = 5

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).absolute().parents[1]))
    from tests.profiler.advice_cases import FASTER, predicted_and_gained

    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for topic, case in FASTER.items():
        if found := list(filter(None, (predicted_and_gained(topic, case, "step_ms") for _ in range(RUNS)))):
            predicted, gained = map(statistics.median, zip(*found, strict=True))
            print(f"{topic:<10} predicted {predicted:5.1f} ms, gained {gained:5.1f} ms, in {len(found)} runs")
        else:
            print(f"{topic:<10} no advice")
