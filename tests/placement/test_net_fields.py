"""A net's field that would change the model is obeyed or named."""

import pytest
from torch import nn

from perfkit.errors import PerfkitError, PerfkitWarning
from perfkit.placement.exprimo.net import Net
from perfkit.placement.exprimo.net_model import NetModel


def convolution(**fields):
    layer = {
        "type": "Convolution",
        "parents": ["in"],
        "filter": [3, 3, -1, 8],
        "strides": [1] * 4,
        "padding": "SAME",
    }
    net = Net.from_data(
        {"layers": {"in": {"type": "Input", "tensor": [2, 8, 8, 8]}, "it": layer | fields}}, "net.json"
    )
    return NetModel(net, 2).layers[1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "last"), [(" GELU", nn.GELU), ("swish", nn.SiLU), ("None", nn.Conv2d), (None, nn.Conv2d)]
)
def test_the_activation_is_obeyed_and_neutral_fields_pass(name, last):
    assert type(convolution(activation_fn=name, groups=1, dilations=[1] * 4)[-1]) is last


@pytest.mark.parametrize(
    "fields",
    [
        {"groups": 8},
        {"dilations": [1, 2, 2, 1]},
        {"data_format": "NCHW"},
        {"activation_fn": "maxout"},
        {"normalizer_fn": "layer_norm"},
    ],
)
def test_a_field_that_is_not_supported_is_refused_by_name(fields):
    with pytest.raises(PerfkitError, match=rf"layer 'it'.*{next(iter(fields))}"):
        convolution(**fields)


def test_an_unknown_field_is_named():
    with pytest.warns(PerfkitWarning, match="'colour' is ignored"):
        convolution(colour="red")
