"""The command trains from PNG files on three stand-in GPUs as it does on the CPU."""

import json
import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path


class Training(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        scratch = tempfile.TemporaryDirectory()
        cls.addClassCleanup(scratch.cleanup)
        cls.folder = Path(scratch.name)
        # The command takes its plug-ins from ../lib.
        for variable, place in (("ORTRAIN", "bin"), ("STAND_IN", "lib")):
            (cls.folder / place).mkdir()
            shutil.copy(os.environ[variable], cls.folder / place)
        cls.ortrain("new", "unet", "--out", "unet.onnx", "--filters", 8, "--depth", 1)
        cls.ortrain("new", "cells", "--out", "cells", "--count", 6)

    @classmethod
    def ortrain(cls, *words):
        command = [str(word) for word in (cls.folder / "bin/ortrain", *words)]
        environment = os.environ | {"ORTRAIN_CACHE": str(cls.folder / "cache")}
        result = subprocess.run(command, cwd=cls.folder, env=environment, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, result.stderr
        assert "one by one" not in result.stderr, result.stderr
        return result.stdout

    def loss_after(self, steps, out, *options):
        data = ["--images", "cells/images", "--masks", "cells/masks", "--crop", "24x16"]
        augment = ["--augment", "flip,rot90,rotate,zoom,brightness,contrast"]
        recipe = ["--batch", 3, "--loss", "bce+dice", "--optimizer", "sgd", "--lr", 0.05, "--steps", steps]
        answer = self.ortrain("train", "unet.onnx", *data, *augment, *recipe, "--out", out, "--json", *options)
        return json.loads(answer)["loss"]

    def test_the_first_steps_give_the_losses_of_the_cpu(self):
        # The first step is launched from one thread. The second and later ones are replayed by three.
        expected = {steps: self.loss_after(steps, f"cpu-{steps}", "--devices", "cpu:0") for steps in (1, 5)}
        self.assertGreater(abs(expected[5] - expected[1]), 0.05)
        for strategy, precision, steps, tolerance in [
            ("data", "fp32", 1, 1e-5),
            ("data", "fp32", 5, 2e-4),
            ("spatial", "bf16", 5, 1e-2),
        ]:
            with self.subTest(f"{steps} steps by {strategy} in {precision}"):
                gpus = ["--devices", "cuda:0,cuda:1,cuda:2", "--strategy", strategy, "--precision", precision]
                got = self.loss_after(steps, f"{strategy}-{steps}", *gpus)
                self.assertAlmostEqual(got, expected[steps], delta=tolerance)
        self.assertTrue(any((self.folder / "cache/replays-v1").iterdir()))


if __name__ == "__main__":
    unittest.main()
