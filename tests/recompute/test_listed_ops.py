"""Every op on the replay list is really replayed here, and gives the same bits."""

import pytest
import torch
from torch.nn import functional as F

from perfkit.recompute import masks
from perfkit.recompute.ops import _POINTWISE, REPLAYABLE
from tests.recompute.support import assert_exact, leaf

aten = torch.ops.aten
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
SECOND = {"add", "div", "mul", "sub", "pow", "eq", "ne", "gt", "ge", "lt", "le"}
ARGUMENTS = {
    **{name: lambda x: (x.detach().flip(0) + 1,) for name in SECOND},
    **{name: lambda x: (0.5,) for name in ("clamp", "clamp_max", "clamp_min")},
    **{name: lambda x: (x.detach() + 1, x.detach() + 2) for name in ("addcdiv", "addcmul")},
    **{name: lambda x: (x.flip(0),) for name in ("bitwise_and", "bitwise_or")},
    "lerp": lambda x: (x.detach().flip(0), 0.3),
    "masked_fill": lambda x: (x > 0.5, 2.0),
    "threshold": lambda x: (0.5, 0.0),
}


def pointwise(name):
    base = name.rstrip("_")

    def run(x):
        operand = (
            x > 0.5
            if base.startswith("bitwise")
            else x.detach() * 1
            if base in ["eq", "ne", "gt", "ge", "lt", "le", "logical_not"]
            else x * 1
        )
        return getattr(aten, name)(operand, *ARGUMENTS.get(base, lambda x: ())(operand))

    return run


def index_of(x):
    return torch.tensor([1, 0, 1], device=x.device)


def ones(x, *shape):
    return torch.linspace(0.5, 1.5, torch.Size(shape).numel(), device=x.device).view(shape)


def attention(backend):
    def run(x):
        with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
            q = x.repeat(1, 1, 8, 8).half() if x.is_cuda else x
            return F.scaled_dot_product_attention(q, q, q, dropout_p=0.1 * x.is_cuda)

    return run


def batch_norm(x):
    return F.batch_norm(x, ones(x, 4), ones(x, 4), ones(x, 4), ones(x, 4), True)


OPS = {
    **{form: pointwise(form) for name in _POINTWISE.split() for form in (name, f"{name}_")},
    "_prelu_kernel": lambda x: F.prelu(x, ones(x, 4)),
    "glu": F.glu,
    "maximum": lambda x: torch.maximum(x, x.flip(0)),
    "minimum": lambda x: torch.minimum(x, x.flip(0)),
    "rsub": lambda x: 1 - x,
    "softplus": F.softplus,
    "where": lambda x: torch.where(x > 0.5, x, 0),
    "_to_copy": lambda x: x.double(),
    "cat": lambda x: torch.cat([x, x], 1),
    "clone": lambda x: x.transpose(1, 2).contiguous(),
    "constant_pad_nd": lambda x: F.pad(x, (1, 2)),
    "embedding": lambda x: F.embedding(index_of(x), x[0, 0]),
    "flip": lambda x: x.flip(1),
    "gather": lambda x: x.flatten().gather(0, index_of(x)[:2]),
    "index": lambda x: x[:, index_of(x)[:2]],
    "index_select": lambda x: x.index_select(1, index_of(x)[:2]),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "reflection_pad2d": lambda x: F.pad(x.detach(), (1, 1, 1, 1), "reflect"),
    "replication_pad2d": lambda x: F.pad(x.detach(), (1, 1, 1, 1), "replicate"),
    "repeat": lambda x: x.repeat(1, 2, 1, 1),
    "roll": lambda x: x.roll(1, 2),
    "stack": lambda x: torch.stack([x, x]),
    "full": lambda x: torch.full((3,), 2.0, device=x.device),
    "full_like": lambda x: torch.full_like(x, 2),
    "new_ones": lambda x: x.new_ones(3),
    "new_zeros": lambda x: x.new_zeros(3),
    "ones": lambda x: torch.ones(3, device=x.device),
    "ones_like": torch.ones_like,
    "zeros": lambda x: torch.zeros(3, device=x.device),
    "zeros_like": torch.zeros_like,
    "_log_softmax": lambda x: x.log_softmax(1),
    "_safe_softmax": lambda x: aten._safe_softmax(x.masked_fill(x[:, :1] > 0.8, -torch.inf), 1),
    "_softmax": lambda x: x.softmax(1),
    "amax": lambda x: x.amax(1),
    "linalg_vector_norm": lambda x: x.norm(dim=1),
    "mean": lambda x: x.mean(1),
    "sum": lambda x: x.sum(1),
    "var": lambda x: x.var(1),
    "addmm": lambda x: F.linear(x, ones(x, 5, 8), ones(x, 5)),
    "baddbmm": lambda x: torch.baddbmm(x[0], x[0], x[1]),
    "bmm": lambda x: x @ x,
    "mm": lambda x: x @ ones(x, 8, 5),
    "convolution": lambda x: F.conv2d(x, ones(x, 3, 4, 3, 3)),
    "_adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, 4),
    "avg_pool2d": lambda x: F.avg_pool2d(x, 2),
    "avg_pool3d": lambda x: F.avg_pool3d(x, 2),
    "max_pool2d_with_indices": lambda x: F.max_pool2d(x, 3, 2, 1),
    "max_pool3d_with_indices": lambda x: F.max_pool3d(x, 2),
    "upsample_bilinear2d": lambda x: F.interpolate(x.detach(), scale_factor=2, mode="bilinear"),
    "upsample_nearest1d": lambda x: F.interpolate(x[0], scale_factor=2),
    "upsample_nearest2d": lambda x: F.interpolate(x, scale_factor=2),
    "upsample_nearest3d": lambda x: F.interpolate(x[None], scale_factor=2),
    "_weight_norm_interface": lambda x: torch._weight_norm(x, ones(x, 2, 1, 1, 1)),
    "native_batch_norm": lambda x: torch.native_batch_norm(
        x, ones(x, 4), ones(x, 4), None, None, True, 0.1, 1e-5
    )[0],
    "native_group_norm": lambda x: F.group_norm(x, 2),
    "native_layer_norm": lambda x: F.layer_norm(x, (8,)),
    "bernoulli": lambda x: torch.bernoulli(x.detach()),
    "native_dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "rand": lambda x: torch.rand(3, device=x.device),
    "rand_like": torch.rand_like,
    "randn": lambda x: torch.randn(3, device=x.device),
    "randn_like": torch.randn_like,
    "bernoulli_": lambda x: x.new_empty(3).bernoulli_(0.6),
    "copy_": lambda x: torch.empty_like(x).copy_(x),
    "fill_": lambda x: torch.empty_like(x).fill_(2),
    "normal_": lambda x: torch.empty_like(x).normal_(),
    "uniform_": lambda x: torch.empty_like(x).uniform_(),
    "zero_": lambda x: torch.empty_like(x).zero_(),
}
ONLY_ON = {
    "cpu": {"_scaled_dot_product_flash_attention_for_cpu": attention("FLASH_ATTENTION")},
    "cuda": {
        "cudnn_batch_norm": batch_norm,
        "_fused_rms_norm": lambda x: F.rms_norm(x, (8,), ones(x, 8)),
        "_scaled_dot_product_flash_attention": attention("FLASH_ATTENTION"),
        "_scaled_dot_product_efficient_attention": attention("EFFICIENT_ATTENTION"),
        "_scaled_dot_product_cudnn_attention": attention("CUDNN_ATTENTION"),
    },
}


def program_for(op, device, dtype=None):
    def program():
        x, scale = leaf(2, 4, 8, 8, device=device, dtype=dtype), leaf(1, device=device)
        return (op(x.sigmoid()) * scale).sum(), [x, scale]  # The product saves the op's output.

    return program


def test_every_listed_op_has_a_case():
    assert {*OPS, *ONLY_ON["cpu"], *ONLY_ON["cuda"]} == REPLAYABLE


@pytest.mark.parametrize("device", DEVICES)
def test_listed_ops_are_replayed_exactly(device):
    never = [
        name
        for name, op in (OPS | ONLY_ON[device]).items()
        if name not in assert_exact(program_for(op, device))[1]
    ]
    assert not never


def channels_last(op):
    return lambda x: op(x.contiguous(memory_format=torch.channels_last))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    ("op", "shortcuts"),
    [
        (batch_norm, ["saved statistics"]),
        (channels_last(batch_norm), ["saved statistics"]),
        (lambda x: batch_norm(x.transpose(2, 3)), []),
        (lambda x: F.batch_norm(x, ones(x, 4), ones(x, 4)), []),
        (OPS["max_pool2d_with_indices"], ["gather by saved indices", "narrow integers"]),
        (channels_last(OPS["max_pool2d_with_indices"]), ["gather by saved indices", "narrow integers"]),
        (lambda x: F.dropout(x[:1, :3, :5, :7], 0.3), ["one bit an element"] * 2),
    ],
)
def test_shortcuts_are_taken_where_they_are_exact(op, shortcuts, dtype):
    torch.set_default_dtype(torch.float64 if dtype is torch.float64 else torch.float32)
    try:
        findings, _ = assert_exact(program_for(op, "cpu", dtype))
    finally:
        torch.set_default_dtype(torch.float32)
    assert sorted(shortcut.name for shortcut in findings.exact.values() if shortcut) == shortcuts


@pytest.mark.parametrize("pack", [masks.pack_on_host, masks.pack_with_ops])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.float64])
def test_masks_of_any_length_survive_packing(pack, dtype):
    for count in (1, 7, 64, 8191, 8193, 40_000):
        mask = (torch.rand(count, generator=torch.Generator().manual_seed(count)) < 0.7).to(dtype)
        unpack, (bits, *rest) = pack(mask)
        assert torch.equal(unpack(bits, *rest), mask) and bits.nbytes <= count // 8 + 1024


def test_a_large_dropout_mask_is_packed_too():
    def program():
        x = leaf(2**20)
        return F.dropout(x, 0.5).sum(), [x]

    assert assert_exact(program)[0].exact[("", "div_", 0), 0].name == "one bit an element"


def test_a_third_value_is_not_packed():
    mask = torch.zeros(10_000)
    mask[[5, 9_999]] = torch.tensor([2.0, -0.0])
    assert masks.pack_on_host(mask) is None
