"""ResNet (He et al., 2016), with BatchNorm. Bottlenecks stride in their 3x3 convolution."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from optlab.data import images
from optlab.workloads.images import classifier_workload, fit
from optlab.workloads.workload import Workload


def _conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return [conv, nn.BatchNorm2d(outputs)]


class ResNetBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, *, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        narrow = [*_conv_norm(inputs, width, 1), nn.ReLU(inplace=True)] if bottleneck else []
        self.branch = nn.Sequential(
            *narrow,
            *_conv_norm(width if bottleneck else inputs, width, 3, stride),
            nn.ReLU(inplace=True),
            *_conv_norm(width, self.outputs, 1 if bottleneck else 3),
        )
        reshapes = stride != 1 or inputs != self.outputs
        self.shortcut = (
            nn.Sequential(*_conv_norm(inputs, self.outputs, 1, stride))
            if reshapes
            else nn.Identity()
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.shortcut(x) + self.branch(x))


class ResNet(nn.Module):
    def __init__(
        self,
        *,
        shape: tuple[int, int, int],
        classes: int,
        stages: Sequence[int],
        width: int,
        bottleneck: bool = False,
        stem: str = "plain",
    ) -> None:
        super().__init__()
        self.shape = shape
        kernel, stride = {"plain": (3, 1), "strided": (3, 2), "imagenet": (7, 2)}[stem]
        pool = [nn.MaxPool2d(3, 2, padding=1)] if stem == "imagenet" else []
        self.stem = nn.Sequential(
            *_conv_norm(shape[0], width, kernel, stride), nn.ReLU(inplace=True), *pool
        )
        self.blocks = nn.ModuleList()
        channels = width
        for stage, count in enumerate(stages):
            for index in range(int(count)):
                halves = stage > 0 and index == 0
                block = ResNetBlock(
                    channels, width << stage, 2 if halves else 1, bottleneck=bottleneck
                )
                self.blocks.append(block)
                channels = block.outputs
        self.head = nn.Linear(channels, classes)

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.stem(fit(pixels, self.shape))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((2, 3)))


def build(
    *,
    size: str,
    data: str,
    val_data: str | None = None,
    classes: int | None = None,
    channels: int | None = None,
    resolution: int | None = None,
    **options: Any,
) -> Workload:
    """The catalog has already turned `size` into the other options."""
    found = images.load(data, val_data)
    shape = found.model_shape(channels, resolution)
    model = ResNet(shape=shape, classes=found.padded_classes(classes), **options)
    return classifier_workload(model, found, list(model.blocks))
