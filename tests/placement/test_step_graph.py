"""The layer graph of a traced step."""

import pytest
import torch
from torch import nn

from perfkit.formats.device_graph import DeviceGraph
from perfkit.formats.run_config import SimulatorOptions
from perfkit.placement.planning.problem import PlacementProblem
from perfkit.placement.planning.step_graph import graph_of_step
from perfkit.recompute.planning.planner import Planner
from perfkit.recompute.tracer import trace_step
from tests.support import nets
from tests.support.placement import make, residual_net

HARDWARE = DeviceGraph.model_validate(nets.device_graph())


def traced(build, batch):
    model = make(build)
    step = trace_step(model, lambda: model.loss(batch), batch).model_copy(
        update={"optimizer_state_share": 2.0}
    )
    return model, step, PlacementProblem(graph_of_step(step, HARDWARE, SimulatorOptions()), HARDWARE)


def resnet():
    return pytest.importorskip("torchvision").models.resnet18(num_classes=4), torch.randn(8, 3, 96, 96), (8,)


def gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=64, n_positions=64, n_embd=32, n_layer=4, n_head=2, use_cache=False
    )
    return transformers.GPT2LMHeadModel(config).train(), torch.randint(64, (8, 64)), (8, 64)


@pytest.mark.parametrize("workload", [resnet, gpt2])
def test_memory_counts_weights_gradients_state_and_the_measured_activations(workload):
    net, inputs, labels = workload()
    model, step, problem = traced(lambda: net, (inputs, torch.randint(4, labels)))
    standing = 4 * sum(weight.nbytes for weight in model.parameters()) + sum(
        b.nbytes for b in model.buffers()
    )
    assert sum(layer.resident for layer in problem.graph.layers) == standing
    activations = problem.simulate(dict.fromkeys(problem.genes, 1)).peak_bytes[1] - standing - inputs.nbytes
    assert 0.95 < activations / Planner(step).plain.activation_bytes < 1.25
    if workload is gpt2:
        assert problem.genes["net.lm_head"] == problem.genes["net.transformer.wte"]
        assert len(set(problem.genes.values())) > 30


def test_functional_code_goes_with_its_data_and_unused_weights_have_a_home():
    def build():
        net = residual_net(blocks=2)
        net[1].spare = nn.Linear(3, 3)
        return net

    _, step, problem = traced(build, (torch.randn(6, 8), torch.randint(4, (6,))))
    layers, genes = problem.graph.layers, problem.genes
    assert "net.1" not in genes and "net.1.spare" in genes and genes["net.1.relu"] == genes["net.1.norm"]
    joining = next(layer for layer in layers if layer.owner == "net.1.dropout")
    assert [layers[parent].owner for parent in joining.parents] == ["net.1.second", "net.0"]
    assert [(layer.output, layer.gradient) for layer in layers[:3]] == [(192, 0), (48, 0), (192, 192)]

    timed = graph_of_step(step, HARDWARE, SimulatorOptions(), timed_on=lambda owner: HARDWARE.devices[1])
    measured = sum(op.forward_ms + op.backward_ms for op in step.ops)
    assert timed.times_ms[..., 1].sum() == pytest.approx(measured) and timed.times_ms[..., 0].sum() > measured
