"""The `grayscale` transform: three equal channels, weighted as in torchvision."""

from batchwell_service.transforms import colors
from batchwell_service.transforms.canvas import Canvas, PictureTransform


class Grayscale(PictureTransform):
    def paint(self, canvas: Canvas, drawn: None) -> None:
        colors.saturation(canvas, 0)

    def warm_up(self) -> None:
        colors.warm_up()
