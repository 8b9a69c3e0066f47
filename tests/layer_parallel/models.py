"""Tiny networks whose sizes divide evenly by nothing."""

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.resnet import BasicBlock

CLASSES, IMAGE = 5, (3, 13, 11)


def unit(inputs, outputs, kernel, **options):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, bias=False, **options),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class Vgg(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(3, 7, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
            *(nn.Conv2d(7, 9, 3, padding=1), nn.BatchNorm2d(9), nn.ReLU(inplace=True)),
        )
        self.pool = nn.AdaptiveAvgPool2d((3, 2))
        self.classifier = nn.Sequential(
            *(nn.Linear(54, 11), nn.ReLU(inplace=True), nn.Dropout(dropout)),
            *(nn.Linear(11, 10), nn.ReLU(), nn.Linear(10, CLASSES)),
        )

    def forward(self, x):
        x = self.pool(self.features(x))
        return self.classifier(x.view(x.size(0), -1))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(unit(3, 6, 5, padding=2), nn.MaxPool2d(3, 2, 1))
        shortcut = nn.Sequential(nn.Conv2d(6, 10, 1, 2, bias=False), nn.BatchNorm2d(10))
        self.blocks = nn.Sequential(BasicBlock(6, 6), BasicBlock(6, 10, 2, shortcut))
        self.pool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(10, CLASSES)

    def forward(self, x):
        return self.fc(torch.flatten(self.pool(self.blocks(self.stem(x))), 1))


class Inception(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = unit(3, 6, 3, stride=2)
        self.narrow = unit(6, 5, 1)
        self.deep = nn.Sequential(unit(6, 4, (1, 3), padding=(0, 1)), unit(4, 5, (3, 1), padding=(1, 0)))
        self.left, self.right, self.pooled = unit(5, 3, 3, padding=1), unit(5, 2, 1), unit(6, 3, 1)
        self.fc = nn.Linear(13, CLASSES)

    def forward(self, x):
        x = self.stem(x)
        narrow, deep = self.narrow(x), self.deep(x)
        deep = torch.cat([self.left(deep), self.right(deep)], 1)
        x = torch.cat([narrow, deep, self.pooled(F.avg_pool2d(x, 3, stride=1, padding=1))], 1)
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))


NETS = {"vgg": Vgg, "resnet": ResNet, "inception": Inception}
