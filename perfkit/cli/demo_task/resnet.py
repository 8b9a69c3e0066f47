"""A bottleneck ResNet (He et al., 2015) for small images."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

EXPANSION = 4


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    """Returns a convolution followed by group normalisation.

    Batch normalisation mixes samples, so a pipeline could not divide its batches and learn the same.
    """
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, nn.GroupNorm(1, outputs))


class Bottleneck(nn.Module):
    """A residual block that narrows its input, convolves it, and widens it again."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        outputs = width * EXPANSION
        self.reduce = conv_norm(inputs, width, 1)
        self.convolve = conv_norm(width, width, 3, stride)
        self.expand = conv_norm(width, outputs, 1)
        self.shortcut = (
            nn.Identity() if (inputs, stride) == (outputs, 1) else conv_norm(inputs, outputs, 1, stride)
        )
        # Each block begins close to its shortcut, so that a deep net learns within a few steps.
        nn.init.constant_(self.expand.get_parameter("1.weight"), 0.1)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.expand(self.convolve(self.reduce(x).relu_()).relu_())
        return (residual + self.shortcut(x)).relu_()


class ResNet(nn.Module):
    """A ResNet for small images. By default it has 26 layers, at a quarter of the usual width."""

    def __init__(self, classes: int, depths: Sequence[int] = (2, 2, 2, 2), width: int = 16) -> None:
        super().__init__()
        self.stem = nn.Sequential(conv_norm(3, width, 3), nn.ReLU(inplace=True))
        self.stages = nn.Sequential()
        channels = width
        for stage, depth in enumerate(depths):
            blocks = nn.Sequential()
            for block in range(depth):
                blocks.append(Bottleneck(channels, width << stage, stride=2 if stage and not block else 1))
                channels = (width << stage) * EXPANSION
            self.stages.append(blocks)
        self.head = nn.Linear(channels, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.stages(self.stem(images)).mean((2, 3)))
