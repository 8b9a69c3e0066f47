"""Every figure that needs a GPU, each beside its peer, in under 10 minutes.

    python benchmarks/gpu.py [JOB ...] [--minutes 9.5] [--output gpu.json]
    python benchmarks/gpu.py --tiny     # the same code at toy sizes, on a CPU if there is no GPU

Each job runs in processes of its own, and is cut off when the time is up. The jobs that matter most come
first, and each result is printed and saved as it arrives. It exits with 1 if a job fails or is left out for
lack of time. It needs no MLflow, and downloads nothing. Most jobs need torchvision and transformers, and
`torch_remat` joins the peers of recompute where it is installed.

A `peak-` job's figures are those of memory_budget.py: the whole peak at the step time, the result, and for a
budget its techniques, the planning time and the prediction's error.
"""

import argparse
import json
import os
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import gpu_jobs
import torch

from perfkit._torch.features import why_too_old
from perfkit.cli.self_check.processes import ProcessFailed, run_apart
from perfkit.cli.self_check.suite import describe_machine

LONGEST_JOB_S = 150


def is_cached(model: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(model, "model.safetensors"), str)


def obstacle(job: gpu_jobs.Job, setup: gpu_jobs.Setup) -> str | None:
    if missing := [name for name in job.packages if not find_spec(name)]:
        return f"it needs {' and '.join(missing)}"
    if job.download and not is_cached(job.download):
        return f"it needs `hf download {job.download}`"
    if job.ranks > 1 and setup.gpus == 1:
        return "it needs two GPUs"
    return job.feature and why_too_old(job.feature)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "jobs", nargs="*", metavar="JOB", help=f"of {', '.join(gpu_jobs.JOBS)}; all by default"
    )
    parser.add_argument("--tiny", action="store_true", help="toy sizes, which show only that it runs")
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--output", type=Path, default=Path("gpu.json"))
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    deadline, setup = (
        time.monotonic() + 60 * options.minutes,
        gpu_jobs.Setup(torch.cuda.device_count(), options.tiny),
    )
    if unknown := set(options.jobs) - set(gpu_jobs.JOBS):
        parser.error(f"no such job: {', '.join(sorted(unknown))}")
    if not setup.gpus and not setup.tiny:
        parser.error("this machine has no GPU. --tiny runs on a CPU.")
    results = {"machine": describe_machine(), "tiny": setup.tiny, "jobs": {}}
    print(results["machine"], "\n\n| Job | Figure | Value |\n|---|---|---|", flush=True)
    names = options.jobs or [name for name, job in gpu_jobs.JOBS.items() if job.when_tiny or not setup.tiny]
    for name in names:
        job, left = gpu_jobs.JOBS[name], deadline - time.monotonic()
        if reason := obstacle(job, setup):
            figures = {"skipped": reason}
        elif left <= 0:
            figures = {"failed": "the time was up. Run this job by name."}
        else:
            try:
                seconds = left if options.jobs else min(left, LONGEST_JOB_S)
                figures = run_apart(gpu_jobs.run, name, setup, seconds=seconds, ranks=job.ranks)
            except ProcessFailed as failure:
                figures = {"failed": str(failure)}
                print(failure.details, file=sys.stderr)
        print("\n".join(f"| {name} | {figure} | {value} |" for figure, value in figures.items()), flush=True)
        results["jobs"][name] = figures
        options.output.write_text(json.dumps(results, indent=1), "utf-8")
    return int(any("failed" in figures for figures in results["jobs"].values()))


if __name__ == "__main__":
    sys.exit(main())
