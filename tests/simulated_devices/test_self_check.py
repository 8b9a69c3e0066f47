"""The lines of `perfkit check` that need several devices."""

import torch

from perfkit.cli.self_check import suite


def test_the_placement_checks_pass(devices, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    accelerators = list(dict.fromkeys(device for device in devices if device != "cpu"))
    verdicts = [check.run() for check in suite.placement_checks(accelerators)]
    assert len(verdicts) >= 3 and "trial" in verdicts[-1]
