"""What the tests of both frameworks share."""

import tempfile
import unittest
from pathlib import Path

import numpy as np
import ortrain


class RoundTripTest(unittest.TestCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.file = Path(scratch.name) / "model.onnx"
        self.random = np.random.default_rng(0)

    def assert_drops(self, model: ortrain.Model, x: np.ndarray, y: np.ndarray) -> None:
        runs = [model.fit(x, y, loss="mse", lr=1e-20, steps=1, no_dropout=off, verbose=False) for off in (False, True)]
        self.assertGreater(abs(runs[0][0]["train_loss"] - runs[1][0]["train_loss"]), 1e-4)

    def drawn(self, x: np.ndarray) -> np.ndarray:
        """The sorted outputs, in training, of a model that ends by adding a weight of zeros as large as its output."""
        model, y = ortrain.load(self.file), self.random.normal(size=x.shape).astype(np.float32)
        model.fit(x, y, loss="mse", optimizer="sgd", lr=x.size / 2, steps=1, batch=len(x), verbose=False)
        return np.sort((y - next(iter(model.weights().values())).reshape(y.shape)).ravel())

    def assert_draws_alike(self, x: np.ndarray, theirs: np.ndarray) -> None:
        ours, theirs = self.drawn(x), np.sort(theirs.ravel())
        self.assertLess(np.abs(ours - theirs).mean(), 0.07 * theirs.std())
        self.assertAlmostEqual(ours.std() / theirs.std(), 1, delta=0.03)
