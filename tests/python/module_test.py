"""The module, and through it the public C++ interface."""

import contextlib
import os
import signal
import tempfile
import threading
import unittest
import warnings
from pathlib import Path

import numpy as np
import ortrain


class ModuleTest(unittest.TestCase):
    def setUp(self) -> None:
        warnings.filterwarnings("ignore", ".*(one class everywhere|is constant)")
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)
        self.file = self.folder / "unet.onnx"
        ortrain.new_unet(self.file, filters=4, depth=1)
        self.model = ortrain.load(self.file, devices=["cpu:0", "cpu:1"], threads=2)
        random = np.random.default_rng(0)
        self.masks = random.random((8, 1, 2, 3)).repeat(8, axis=2).repeat(8, axis=3) > 0.5
        self.images = self.masks + random.normal(0, 0.1, self.masks.shape)

    def test_learns_from_arrays_and_scores_what_it_predicts(self) -> None:
        pairs = (self.images, self.masks)
        history = self.model.fit(*pairs, validation=pairs, epochs=15, lr=0.03, crop=(16, 16), verbose=False)
        self.assertEqual([epoch["epoch"] for epoch in history], list(range(1, 16)))
        self.assertGreater(history[-1]["val_iou"], 0.9)
        found = self.model.predict(self.images, write="probabilities") > 0.5
        iou = (found & self.masks).sum() / (found | self.masks).sum()
        self.assertAlmostEqual(self.model.evaluate(*pairs)["iou"], iou, places=5)

    def test_batches_train_as_arrays_do(self) -> None:
        other = ortrain.load(self.file, devices="cpu:0", threads=1)
        recipe = {"optimizer": "sgd", "lr": 0.1, "epochs": 3, "verbose": False}
        self.model.fit(self.images, self.masks, batch=8, **recipe)
        history = other.fit([(self.images, self.masks)], validation=[(self.images, self.masks)], **recipe)
        for name, values in other.weights().items():
            np.testing.assert_allclose(values, self.model.weights()[name], atol=1e-4)
        halves = ((self.images[part], self.masks[part]) for part in (slice(0, 3), slice(3, 8)))
        self.assertAlmostEqual(other.evaluate(halves)["loss"], history[-1]["val_loss"], places=5)
        self.assertEqual(other.predict(iter([self.images[:3], self.images[3:]])).shape, self.masks.shape)
        with self.assertRaisesRegex(ortrain.Error, "generator"):
            other.fit(iter([(self.images, self.masks)]), **recipe)

    def test_files_and_the_run_folder(self) -> None:
        for name, array in (("x.npy", self.images), ("y.npy", self.masks)):
            np.save(self.folder / name, array)
        run = self.folder / "run"
        self.model.fit(self.folder / "x.npy", self.folder / "y.npy", steps=2, val_split=0.25, out=run, verbose=False)
        self.assertIn("val_iou", (run / "metrics.csv").read_text())
        self.assertEqual(ortrain.load(run / "last.onnx").predict_to(self.folder / "x.npy", self.folder / "z.npy"), 8)
        np.testing.assert_allclose(np.load(self.folder / "z.npy"), self.model.predict(self.images), atol=1e-4)

    def test_a_run_records_its_options_and_resumes_with_them(self) -> None:
        np.save(self.folder / "x.npy", self.images)
        run = self.folder / "run"
        pairs = (self.folder / "x.npy", self.masks)
        recipe = {"loss": "dice", "mean": 0.5, "std": 0.25, "prepared": False, "verbose": False}
        self.model.fit(*pairs, steps=2, out=run, **recipe)
        recorded = (run / "options.toml").read_text()
        for line in ('loss = "dice"', "threads = 2", f'images = "{pairs[0]}"', f'model = "{self.file}"', "[run]"):
            self.assertIn(line, recorded.splitlines())

        resumed, undisturbed = (ortrain.load(self.file, devices=["cpu:0", "cpu:1"], threads=2) for _ in range(2))
        resumed.fit(*pairs, steps=4, out=run, resume=True, verbose=False)
        undisturbed.fit(*pairs, steps=4, **recipe)
        for name, values in resumed.weights().items():
            np.testing.assert_array_equal(values, undisturbed.weights()[name])
        with self.assertRaisesRegex(ortrain.Error, "`loss`"):
            resumed.fit(*pairs, steps=6, out=run, resume=True, loss="bce")

    def test_weights_have_the_files_shapes_and_can_be_set(self) -> None:
        weights = self.model.weights()
        self.assertIn((4, 1, 3, 3), [values.shape for values in weights.values()])
        self.model.set_weights({name: values * 2 for name, values in weights.items()})
        self.model.save(self.folder / "doubled.onnx")
        for name, values in ortrain.load(self.folder / "doubled.onnx").weights().items():
            np.testing.assert_array_equal(values, weights[name] * 2)
        with self.assertRaisesRegex(ortrain.Error, "shape"):
            self.model.set_weights({next(iter(weights)): np.zeros(77)})

    def test_callbacks_stop_a_run_and_their_errors_come_out(self) -> None:
        class Stopper(ortrain.Callback):
            def on_step(self, metrics: ortrain.Metrics) -> bool:
                return metrics["step"] == 3

        class Faulty(ortrain.Callback):
            def on_epoch(self, metrics: ortrain.Metrics) -> None:
                raise KeyError("mine")

        self.assertEqual(len(self.model.fit(self.images, self.masks, callbacks=[Stopper()], verbose=False)), 2)
        with self.assertRaisesRegex(KeyError, "mine"):
            self.model.fit(self.images, self.masks, callbacks=[Faulty()], verbose=False)
        self.assertEqual(self.model.evaluate(self.images, self.masks)["samples"], 8)

    def test_other_threads_run_and_ctrl_c_saves(self) -> None:
        def interrupt() -> None:
            while not (self.folder / "run" / ".lock").exists():
                threading.Event().wait(0.01)
            signal.raise_signal(signal.SIGINT)

        self.addCleanup(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        threading.Thread(target=interrupt, daemon=True).start()
        with self.assertRaises(KeyboardInterrupt):
            self.model.fit(self.images, self.masks, steps=10**6, out=self.folder / "run", verbose=False)
        self.assertTrue((self.folder / "run" / "last.onnx").exists())

    def test_wrong_input_raises_the_command_lines_messages(self) -> None:
        with self.assertRaisesRegex(ortrain.Error, "Did you mean.*epochs"):
            self.model.fit(self.images, self.masks, epocs=1)
        with self.assertRaisesRegex(ortrain.Error, "devices.*load"):
            self.model.fit(self.images, self.masks, devices="cpu:0")
        with self.assertRaisesRegex(ortrain.Error, "8 images.*3 targets"):
            self.model.fit(self.images, self.masks[:3])
        with self.assertRaisesRegex(ortrain.Error, "absent"):
            ortrain.load(self.folder / "absent.onnx")

    def test_an_iterable_of_dicts_gets_a_folder_a_schedule_and_accumulation(self) -> None:
        other = ortrain.load(self.file, devices="cpu:0")
        recipe = {"optimizer": "sgd", "lr": 0.1, "epochs": 3, "schedule": "cosine", "freeze_bn": True, "verbose": False}
        weights = np.linspace(0, 2, self.masks.size).reshape(self.masks.shape)
        parts = [slice(0, 3), slice(3, 8)]
        batches = [{"image": self.images[part], "mask": self.masks[part], "weight": weights[part]} for part in parts]
        history = other.fit(batches, validation=batches, accumulate=2, out=self.folder / "run", **recipe)
        self.assertEqual(history[-1]["step"], 3)
        self.assertTrue((self.folder / "run" / "best.onnx").exists())
        self.model.fit(self.images, self.masks, weight_maps=weights, batch=8, **recipe)
        for name, values in other.weights().items():
            np.testing.assert_allclose(values, self.model.weights()[name], atol=1e-4)

    def test_after_patience_it_holds_its_best_weights(self) -> None:
        contrary = (self.images, ~self.masks)
        history = self.model.fit(self.images, self.masks, validation=contrary, patience=2, lr=0.1, verbose=False)
        self.assertGreater(history[-1]["val_loss"], least := min(epoch["val_loss"] for epoch in history))
        self.assertAlmostEqual(self.model.evaluate(*contrary)["loss"], least, places=5)

    def test_another_optimiser_and_a_run_after_divergence_begin_afresh(self) -> None:
        start, fresh = self.model.weights(), ortrain.load(self.file, devices=["cpu:0", "cpu:1"], threads=2)
        fresh.fit(self.images, self.masks, steps=2, verbose=False)
        for earlier in ({"optimizer": "sgd", "momentum": 0.9}, {"lr": 1e30}):
            with contextlib.suppress(ortrain.Error):
                self.model.fit(self.images, self.masks, steps=9, verbose=False, **earlier)
            self.model.set_weights(start)
            self.model.fit(self.images, self.masks, steps=2, verbose=False)
            for name, values in fresh.weights().items():
                np.testing.assert_array_equal(values, self.model.weights()[name])

    def test_masks_lists_of_paths_inspect_and_optimize(self) -> None:
        found = self.model.predict(self.images) > 0
        np.testing.assert_array_equal(self.model.predict(self.images, write="masks"), 255 * found)
        files = [self.folder / name for name in ("a.npy", "b.npy")]
        for file, part in zip(files, np.split(self.images, 2), strict=True):
            np.save(file, part)
        np.testing.assert_array_equal(self.model.predict(files) > 0, found)
        self.assertEqual(self.model.inspect()["inputs"][0]["name"], "input")
        result = self.model.optimize(files[0], self.folder / "c.npy", targets=files[1], loss="mse", steps=2)
        self.assertEqual(result["steps"], 2)

    def test_a_forked_child_gets_an_error_and_no_hang(self) -> None:
        self.model.predict(self.images)
        with warnings.catch_warnings(action="ignore"):
            child = os.fork()
        if child == 0:
            signal.alarm(20)
            try:
                self.model.predict(self.images)
            except ortrain.Error:
                del self.model
                os._exit(0)
            os._exit(1)
        self.assertEqual(os.waitpid(child, 0)[1], 0)

    def test_profile(self) -> None:
        self.assertEqual(len(self.model.profile((64, 64))["devices"]), 2)
        self.assertFalse(self.model.profile((64, 64), devices="cpu:0", memory=100)["fits"])


if __name__ == "__main__":
    unittest.main()
