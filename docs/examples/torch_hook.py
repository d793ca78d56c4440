"""A retraining hook for a PyTorch classifier of numeric columns: `retrain = "torch_hook:refit"`."""

import mlflow
import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

CLASSES = [0, 1]  # The target's classes in the order of the network's outputs, as in `classes`.
STEPS, ROWS_IN_A_STEP = 400, 256


def refit(features: pd.DataFrame, labels: pd.Series, weights: NDArray[np.float64], destination: str) -> None:
    torch.manual_seed(0)
    rows = torch.tensor(features.to_numpy(np.float32))
    targets = torch.tensor(pd.Index(CLASSES).get_indexer(labels))
    network = torch.nn.Sequential(
        torch.nn.BatchNorm1d(rows.shape[1], momentum=None),  # So that it takes the columns in their own units.
        torch.nn.Linear(rows.shape[1], 32),
        torch.nn.ReLU(),
        torch.nn.Linear(32, len(CLASSES)),
    )
    optimiser = torch.optim.AdamW(network.parameters(), lr=0.01)
    for _ in range(STEPS):
        # The weights are the repair: they say how much the new rows count against the old.
        drawn = torch.multinomial(torch.tensor(weights), ROWS_IN_A_STEP, replacement=True)
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(rows[drawn]), targets[drawn]).backward()
        optimiser.step()
    example = np.zeros((2, rows.shape[1]), np.float32)
    mlflow.pytorch.save_model(network.eval(), destination, input_example=example, pip_requirements=["torch"])
