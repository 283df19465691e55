CODE = """
import random

import numpy as np


class Noise:
    def __len__(self):
        return 9

    def __getitem__(self, index):
        shape = (40, 24, 3) if index % 2 else (24, 40, 3)
        return {"image": np.random.randint(0, 256, shape, np.uint8), "weight": random.random()}


def jitter(sample, rng):
    return sample | {"jitter": rng.random()}
"""


def entries(folder):
    (folder / "contract_noise.py").write_text(CODE)
    source = {"type": "python", "factory": "contract_noise:Noise"}
    return {
        "python": {
            "source": source,
            "recipe": {"type": "samples"},
            "transforms": [{"function": "contract_noise:jitter", "when": "always"}],
        },
        "python_buckets": {
            "source": source,
            "recipe": {"type": "buckets", "density": [1024], "factor": 8},
        },
    }
