"""Sets up a project that watches a small convolutional network through one of its layers.

python docs/examples/digits.py digits && cd digits && dpddm pretrain digits && dpddm audit digits
"""

import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

from dpddm.tasks import telemetry

CONFIGURATION = """\
[monitors.digits]
model = "models:/digits@champion"
target = "digit"
training = "train.npz"
calibration = "holdout.npz"
batches = "incoming/"
embedding_layer = "hidden"
"""


def speckled(images, rng):
    return np.clip(images + rng.normal(0, 0.12, images.shape), 0, 1).astype("float32")


def faded(images, rng):
    """Grey ink on grey paper."""
    contrast = rng.uniform(0.5, 0.7, (len(images), 1, 1, 1))
    return (0.5 + contrast * (images - 0.5)).astype("float32")


def covered(images, rng):
    return np.concatenate([images[:, :, :4], 0 * images[:, :, 4:]], axis=2)


def train(images, digits, seed):
    torch.manual_seed(seed)
    convolutions = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU())
    hidden = nn.Sequential(nn.Flatten(), nn.Linear(256, 32), nn.ReLU())
    network = nn.Sequential(OrderedDict(convolutions=convolutions, hidden=hidden, scores=nn.Linear(32, 10)))
    optimiser = torch.optim.Adam(network.parameters(), 3e-3)
    images, digits = torch.tensor(images), torch.tensor(digits)
    for _ in range(12):
        for rows in torch.randperm(len(images)).split(64):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(images[rows]), digits[rows]).backward()
            optimiser.step()
    return network.eval()


def register(network, images, folder):
    telemetry.turn_off()
    import mlflow

    from dpddm.tasks import tracking

    client = tracking.connect(folder)
    with mlflow.start_run(experiment_id=tracking.experiment_id(client, "digits", folder, create=True)):
        logged = mlflow.pytorch.log_model(
            network,
            name="network",
            signature=mlflow.models.infer_signature(images),
            input_example=np.zeros_like(images[:2]),
            pip_requirements=["torch"],
        )
    client.set_registered_model_alias("digits", "champion", mlflow.register_model(logged.model_uri, "digits").version)


def set_up(folder, seed=0):
    """Returns the images and digits that are in neither the training nor the calibration table."""
    rng = np.random.default_rng(seed)
    pixels, digits = load_digits(return_X_y=True)
    images = (pixels / 16).astype("float32").reshape(-1, 1, 8, 8)
    training, holdout, deployed = np.split(rng.permutation(len(digits)), [900, 1400])

    # Every training image also comes faded and speckled, so the network learns to withstand both.
    augmented = np.concatenate(
        [images[training], *(alter(images[training], rng) for alter in (faded, faded, speckled))]
    )
    (folder / "incoming").mkdir(parents=True)
    np.savez(folder / "train.npz", pixels=augmented, digit=np.tile(digits[training], 4))
    np.savez(folder / "holdout.npz", pixels=images[holdout], digit=digits[holdout])
    register(train(augmented, np.tile(digits[training], 4), seed), images, folder)
    (folder / "dpddm.toml").write_text(CONFIGURATION)

    clean, pale, hidden = np.array_split(images[deployed], 3)
    np.save(folder / "incoming/1-clean.npy", clean)
    np.save(folder / "incoming/2-faded.npy", faded(pale, rng))
    np.save(folder / "incoming/3-half-covered.npy", covered(hidden, rng))
    return images[deployed], digits[deployed]


if __name__ == "__main__":
    set_up(Path(sys.argv[1]).resolve())
