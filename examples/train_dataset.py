"""A PyTorch script with one import changed. It stops in mid-epoch, and resumes exactly."""

import itertools

import torch

from batchwell.torch import DataLoader  # was: from torch.utils.data import DataLoader


class Points(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.points, self.transform = torch.linspace(-1, 1, 256)[:, None], transform

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return self.transform(self.points[index]), 3 * self.points[index]


def train(workers, checkpoint=None, stop_after=None):
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    dataset = Points(lambda point: point + 0.01 * torch.randn(1))
    loader = DataLoader(dataset, batch_size=16, shuffle=True, num_workers=workers)
    if checkpoint:
        model.load_state_dict(checkpoint["model"])
        loader.load_state_dict(checkpoint["loader"])
    batches = (batch for _ in range(loader.epoch, 4) for batch in loader)
    for inputs, targets in itertools.islice(batches, stop_after):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return {"model": model.state_dict(), "loader": loader.state_dict()}


whole = train(workers=2)["model"]["weight"].item()
resumed = train(workers=1, checkpoint=train(workers=2, stop_after=21))["model"]["weight"].item()
print(f"the slope is {whole}, and {resumed} after a resume with another number of workers")
assert whole == resumed
