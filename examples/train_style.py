"""Trains a small network to repaint photos in the style of one picture.

    python examples/train_style.py pipelines.yaml photos painting.jpg

The pipeline is an `image` recipe with a size and ImageNet's mean and std: see docs/style.md.
"""

import argparse
import itertools

import torch
from torch import nn
from torch.nn.functional import mse_loss

from batchwell import style
from batchwell.torch import DataLoader

STYLE_WEIGHT, VARIATION_WEIGHT = 1e3, 0.05


class Painter(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, width, 5, padding=2, padding_mode="reflect"),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1, padding_mode="reflect"),
            nn.ReLU(),
            nn.Conv2d(width, 3, 3, padding=1, padding_mode="reflect"),
        )

    def forward(self, photos):
        return photos + self.layers(photos)


class Features(nn.Module):
    """Fixed random filters, which need no download. A pretrained VGG's layers paint far better."""

    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Conv2d(before, after, 3, stride=2) for before, after in [(3, 16), (16, 32), (32, 64)]
        )
        for stage in self.stages:
            nn.init.kaiming_normal_(stage.weight)
        self.requires_grad_(False)

    def forward(self, images):
        return [images := stage(images).relu() for stage in self.stages]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", help="a pipelines file, or a gateway's address")
    parser.add_argument("pipeline")
    parser.add_argument("painting")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--output", default="stylized.png")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    painter, features = Painter().to(device), Features().to(device)
    optimizer = torch.optim.Adam(painter.parameters(), 3e-3)
    print(f"{style.count_parameters(painter)} parameters")

    with DataLoader(
        arguments.target, arguments.pipeline, arguments.batch_size, device=device
    ) as loader:
        shown = loader.peek()["image"]
        painting = style.load_image(arguments.painting, shown.shape[-1], arguments.batch_size)
        wanted = [style.gram_matrix(maps) for maps in features(painting.to(device))]
        for step, batch in enumerate(itertools.islice(loader.forever(), arguments.steps), 1):
            painted = painter(batch["image"])
            seen = features(painted)
            content = mse_loss(seen[-1], features(batch["image"])[-1])
            texture = sum(map(mse_loss, map(style.gram_matrix, seen), wanted))
            roughness = style.total_variation(painted) / painted[0].numel()
            loss = content + STYLE_WEIGHT * texture + VARIATION_WEIGHT * roughness
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step == 1 or step % 10 == 0:
                print(f"step {step}: loss {loss.item():.4f}")

    style.save_image(torch.cat([shown, painter(shown)], dim=2), arguments.output)
    print(f"wrote {arguments.output}")


if __name__ == "__main__":
    main()
