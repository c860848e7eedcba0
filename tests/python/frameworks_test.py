"""Round trips with the real frameworks: ./run test-frameworks."""

import os
import tempfile
import unittest
from pathlib import Path

import numpy as np
import ortrain
import torch
from torch import nn

os.environ.setdefault("KERAS_BACKEND", "torch")
import keras


class RoundTripTest(unittest.TestCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.file = Path(scratch.name) / "model.onnx"
        keras.utils.set_random_seed(0)
        self.random = np.random.default_rng(0)

    def assert_drops(self, model: ortrain.Model, x: np.ndarray, y: np.ndarray) -> None:
        runs = [model.fit(x, y, loss="mse", lr=1e-20, steps=1, no_dropout=off, verbose=False) for off in (False, True)]
        self.assertGreater(abs(runs[0][0]["train_loss"] - runs[1][0]["train_loss"]), 1e-3)

    def test_pytorch_trains_as_it_would_itself(self) -> None:
        net = nn.Sequential(
            nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4, momentum=0.3), nn.Tanh(), nn.Dropout(0.5),
            nn.ConvTranspose2d(4, 4, 2, 2), nn.BatchNorm2d(4), nn.Conv2d(4, 1, 1),
        )  # fmt: skip
        x, y = torch.randn(4, 2, 16, 24), torch.randn(4, 1, 16, 24)
        ortrain.export(net, x[:1, :, :8], self.file)
        self.assertTrue(net.training and not net[1].running_mean.any())
        self.assert_drops(ortrain.load(self.file), x.numpy(), y.numpy())

        model = ortrain.load(self.file)
        model.fit(x, y, loss="mse", optimizer="sgd", lr=0.1, steps=1, no_dropout=True, verbose=False)
        net[3].p = 0
        nn.functional.mse_loss(net(x), y).backward()
        torch.optim.SGD(net.parameters(), lr=0.1).step()
        for name, values in model.weights().items():
            np.testing.assert_allclose(values, net.state_dict()[name], rtol=2e-3, atol=1e-5, err_msg=name)

        model.fit(x, y, loss="mse", lr=0.05, steps=3, verbose=False)
        ortrain.load_weights(net, model)
        np.testing.assert_allclose(net.eval()(x).detach(), model.predict(x), atol=1e-4)

    def test_frozen_layers_stay_and_channels_drop_whole(self) -> None:
        frozen = nn.BatchNorm2d(64).requires_grad_(False)
        net = nn.Sequential(nn.Conv2d(1, 64, 1), nn.BatchNorm2d(64), frozen, nn.Dropout2d(0.5), nn.Conv2d(64, 1, 1))
        x = torch.randn(1, 1, 8, 8)
        model = ortrain.load(ortrain.export(net, x, self.file))
        model.fit(x, x, loss="mse", optimizer="sgd", lr=0.1, steps=1, verbose=False)
        before = net[4].weight.detach().clone()
        ortrain.load_weights(net, model)
        self.assertTrue((frozen.weight == 1).all() and (net[1].weight != 1).any())
        self.assertTrue(16 <= (net[4].weight == before).sum() <= 48)

    def test_a_module_is_a_loss(self) -> None:
        net, x, y = nn.Conv2d(2, 3, 3, padding=1), torch.randn(4, 2, 12, 20), torch.randn(4, 3, 12, 20)

        class Cosh(nn.Module):
            def forward(self, output, target):
                return ((output - target).exp() + (target - output).exp()).log().mean()

        model = ortrain.load(ortrain.export(net, x, self.file))
        model.fit(x, y, loss=Cosh(), task="values", optimizer="sgd", lr=1, steps=1, verbose=False)
        Cosh()(net(x), y).backward()
        np.testing.assert_allclose(model.weights()["weight"], (net.weight - net.weight.grad).detach(), atol=1e-5)

    def test_keras_trains_as_it_would_itself(self) -> None:
        layers = keras.layers
        image = keras.Input((None, None, 2))
        skip = layers.Activation("tanh")(
            layers.BatchNormalization(momentum=0.7, name="norm")(layers.Conv2D(4, 3, padding="same")(image))
        )
        low = layers.Conv2D(4, 3, strides=2, padding="same", activation="relu")(layers.Dropout(0.5)(skip))
        up = layers.Conv2DTranspose(3, 3, strides=2, padding="same")(low)
        rough = layers.UpSampling2D(interpolation="bilinear")(layers.MaxPooling2D()(skip))
        net = keras.Model(image, layers.Conv2D(1, 1, name="head")(layers.Concatenate()([up, rough, skip])))
        x, y = (self.random.normal(1, 1, (4, 16, 24, channels)).astype(np.float32) for channels in (2, 1))
        ortrain.export(net, x[:1], self.file)
        self.assert_drops(ortrain.load(self.file), x, y)

        model = ortrain.load(self.file)
        model.fit(x, y, loss="mse", lr=0.05, steps=1, verbose=False)
        net(x, training=True)
        expected_mean = net.get_layer("norm").get_weights()[2]
        ortrain.load_weights(net, model)
        np.testing.assert_allclose(net.get_layer("norm").get_weights()[2], expected_mean, atol=1e-5)
        self.assertNotEqual(net.get_layer("head").get_weights()[1][0], 0)
        np.testing.assert_allclose(net.predict(x, verbose=0), model.predict(x), atol=1e-4)

    def test_other_keras_layers_go_there_and_back_into_a_new_build(self) -> None:
        def build() -> keras.Model:
            layers = keras.layers
            image = keras.Input((13, 10, 3))
            x = layers.ZeroPadding2D(((1, 2), (0, 1)))(layers.Rescaling([1, 2, 3], -1)(image))
            x = keras.Sequential([layers.DepthwiseConv2D(3, depth_multiplier=2), layers.ReLU(6, 0.1)])(x)
            x = layers.SeparableConv2D(4, 2, padding="same", dilation_rate=3, activation="silu")(x)
            gate = layers.Reshape((1, 1, 4))(layers.Dense(4, "sigmoid")(layers.GlobalAveragePooling2D()(x)))
            x = layers.BatchNormalization(scale=False)(layers.Dense(5, "gelu")(x * gate + 0.5))
            x = layers.AveragePooling2D(3, 2, "same")(layers.Cropping2D(((1, 0), (0, 2)))(x))
            x = layers.UpSampling2D()(layers.Conv2DTranspose(2, 2, strides=3)(layers.LeakyReLU()(x)))
            return keras.Model(image, layers.Dense(3, "softmax")(layers.Flatten()(x)))

        x = self.random.normal(0, 1, (4, 13, 10, 3)).astype(np.float32)
        model = ortrain.load(ortrain.export(build(), x, self.file))
        model.fit(x, np.array([0, 1, 2, 1]), steps=2, verbose=False)
        again = build()
        ortrain.load_weights(again, model)
        np.testing.assert_allclose(again.predict(x, verbose=0), model.predict(x), atol=1e-4)

        with self.assertRaisesRegex(ortrain.Error, "UnitNormalization"):
            ortrain.export(
                keras.Sequential([keras.Input((4,)), keras.layers.UnitNormalization()]), x[:, 0, :4, 0], self.file
            )

    def test_keras_norms_lambdas_and_frozen_layers_take_its_own_step(self) -> None:
        def build() -> keras.Model:
            layers = keras.layers
            image = keras.Input((12, 10, 3))
            x = layers.Lambda(lambda v: (v - np.float32([1, 0, -1])) / 2)(image)
            x = layers.Normalization(mean=[0.1, 0.2, 0.3], variance=[1, 2, 3])(x)
            x = layers.BatchNormalization(trainable=False)(layers.Conv2D(6, 3, trainable=False)(x))
            x = layers.PReLU()(layers.GroupNormalization(2)(layers.Conv2D(4, 1)(x)))
            x = layers.PReLU(shared_axes=[1, 2])(layers.LayerNormalization()(layers.Resizing(15, 11)(x)))
            x = layers.Lambda(lambda pair: pair[0] * pair[1])([x, layers.GroupNormalization(-1, center=False)(x)])
            return keras.Model(image, layers.Conv2D(1, 1)(x))

        net, again = build(), build()
        net.set_weights([self.random.uniform(0.1, 1, weight.shape) for weight in net.weights])
        again.set_weights(net.get_weights())
        x, y = (self.random.normal(size=shape).astype(np.float32) for shape in ((4, 12, 10, 3), (4, 15, 11, 1)))
        model = ortrain.load(ortrain.export(net, x, self.file))
        model.fit(x, y, loss="mse", optimizer="sgd", lr=0.01, steps=1, verbose=False)
        ortrain.load_weights(again, model)
        net.compile(keras.optimizers.SGD(0.01), "mse")
        net.train_on_batch(x, y)
        for ours, theirs in zip(again.weights, net.weights, strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=2e-5, err_msg=ours.path)

    def test_keras_drops_whole_channels(self) -> None:
        layers = keras.layers
        net = keras.Sequential(
            [keras.Input((None, None, 1)), layers.Conv2D(64, 1), layers.SpatialDropout2D(0.5), layers.Conv2D(1, 1)]
        )
        x = self.random.normal(size=(1, 8, 8, 1)).astype(np.float32)
        model = ortrain.load(ortrain.export(net, x, self.file))
        model.fit(x, x, loss="mse", optimizer="sgd", lr=0.1, steps=1, verbose=False)
        before = net.get_weights()[2]
        ortrain.load_weights(net, model)
        self.assertTrue(16 <= (net.get_weights()[2] == before).sum() <= 48)

    def test_keras_rules_that_would_be_lost_are_named(self) -> None:
        rules = {"kernel_regularizer": "L2", "bias_constraint": "NonNeg", "activity_regularizer": "L1"}
        for rule, name in rules.items():
            net = keras.Sequential([keras.Input((4, 4, 1)), keras.layers.Conv2D(1, 1, **{rule: name})])
            with self.assertRaisesRegex(ortrain.Error, name):
                ortrain.export(net, np.ones((1, 4, 4, 1)), self.file)

    def test_monais_volumes_keep_its_axis_order(self) -> None:
        net = type("Net", (nn.Conv3d,), {"__module__": "monai.networks.nets"})(1, 1, 3, padding=1)
        model = ortrain.load(ortrain.export(net, torch.randn(1, 1, 4, 6, 8), self.file))
        self.assertEqual(model.inspect()["card"]["options"]["axes"], ["xyz"])

    def test_an_export_that_differs_is_refused(self) -> None:
        class Moody(nn.Conv2d):
            def forward(self, x: torch.Tensor) -> torch.Tensor:
                return super().forward(x) * (2 if torch.onnx.is_in_onnx_export() else 1)

        with self.assertRaisesRegex(ortrain.Error, "differs"):
            ortrain.export(Moody(1, 1, 1), torch.randn(1, 1, 8, 8), self.file)
        self.assertEqual(list(self.file.parent.iterdir()), [])


if __name__ == "__main__":
    unittest.main()
