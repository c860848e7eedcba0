"""Round trips with Keras, on the back end that KERAS_BACKEND names: ./run test-frameworks."""

import subprocess
import sys
import unittest
from pathlib import Path

import keras
import numpy as np
import onnx
import ortrain
from keras import layers, ops
from round_trips import RoundTripTest

SCRIPT = Path(__file__).resolve().parents[2] / "models/export/from_keras.py"


class Gated(layers.Layer):
    """With weights of its own, which it computes with before they meet the input."""

    def build(self, shape):
        self.gate = self.add_weight((shape[-1],))
        self.places = self.add_weight((1, *shape[1:]))
        self.norm = layers.BatchNormalization()
        self.norm.build(shape)

    def call(self, x, training=None):
        left, right = ops.split(ops.sigmoid(self.gate) * x + self.places, 2, axis=-1)
        x = ops.concatenate([ops.flip(left, 1), ops.roll(right, 2, axis=2) - ops.mean(left, (1, 2), keepdims=True)], -1)
        x = ops.where(x > 0, x, 0.1 * x[..., 0, None])
        return self.norm(x, training=training)


class Standardised(layers.Conv2D):
    def convolution_op(self, inputs, kernel):
        mean, variance = ops.moments(kernel, [0, 1, 2], keepdims=True)
        return ops.conv(inputs, (kernel - mean) / ops.sqrt(variance + 1e-5), padding="same")


class KerasTest(RoundTripTest):
    def setUp(self) -> None:
        super().setUp()
        keras.utils.set_random_seed(0)

    def normal(self, *shape):
        return self.random.normal(size=shape).astype(np.float32)

    def assert_takes_its_own_step(self, build, x) -> None:
        net, again = build(), build()
        net.set_weights([self.random.uniform(0.1, 1, weight.shape) for weight in net.weights])
        again.set_weights(net.get_weights())
        y = self.normal(*net(x).shape)
        model = ortrain.load(ortrain.export(net, x, self.file))
        onnx.checker.check_model(self.file, full_check=True)
        model.fit(x, y, loss="mse", optimizer="sgd", lr=0.01, steps=1, batch=len(x), verbose=False)
        ortrain.load_weights(again, model)
        net.compile(keras.optimizers.SGD(0.01), "mse", run_eagerly=True)
        net.train_on_batch(x, y)
        for ours, theirs in zip(again.weights, net.weights, strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=2e-5, rtol=1e-4, err_msg=ours.path)

    def test_trains_as_it_would_itself(self) -> None:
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

    def test_other_layers_go_there_and_back_into_a_new_build(self) -> None:
        def build() -> keras.Model:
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

    def test_norms_lambdas_and_frozen_layers_take_its_own_step(self) -> None:
        def build() -> keras.Model:
            image = keras.Input((12, 10, 3))
            x = layers.Lambda(lambda v: (v - np.float32([1, 0, -1])) / 2)(image)
            x = layers.Normalization(mean=[0.1, 0.2, 0.3], variance=[1, 2, 3])(x)
            x = layers.BatchNormalization(trainable=False)(layers.Conv2D(6, 3, trainable=False)(x))
            x = layers.PReLU()(layers.GroupNormalization(2)(layers.Conv2D(4, 1)(x)))
            x = layers.PReLU(shared_axes=[1, 2])(layers.LayerNormalization()(layers.Resizing(15, 11)(x)))
            x = layers.Lambda(lambda pair: pair[0] * pair[1])([x, layers.GroupNormalization(-1, center=False)(x)])
            return keras.Model(image, layers.Conv2D(1, 1)(x))

        self.assert_takes_its_own_step(build, self.normal(4, 12, 10, 3))

    def test_drops_whole_channels(self) -> None:
        net = keras.Sequential(
            [keras.Input((None, None, 1)), layers.Conv2D(64, 1), layers.SpatialDropout2D(0.5), layers.Conv2D(1, 1)]
        )
        x = self.random.normal(size=(1, 8, 8, 1)).astype(np.float32)
        model = ortrain.load(ortrain.export(net, x, self.file))
        model.fit(x, x, loss="mse", optimizer="sgd", lr=0.1, steps=1, verbose=False)
        before = net.get_weights()[2]
        ortrain.load_weights(net, model)
        self.assertTrue(16 <= (net.get_weights()[2] == before).sum() <= 48)

    def test_rules_that_would_be_lost_are_named(self) -> None:
        rules = {"kernel_regularizer": "L2", "bias_constraint": "NonNeg", "activity_regularizer": "L1"}
        for rule, name in rules.items():
            net = keras.Sequential([keras.Input((4, 4, 1)), layers.Conv2D(1, 1, **{rule: name})])
            with self.assertRaisesRegex(ortrain.Error, name):
                ortrain.export(net, np.ones((1, 4, 4, 1)), self.file)

    def test_custom_and_shared_layers_and_attention_take_its_own_step(self) -> None:
        def build() -> keras.Model:
            image, shared = keras.Input((6, 5, 3)), layers.Conv2D(4, 1, activation="hard_silu")
            x = Gated()(layers.Average()([shared(image), shared(image * image)]))
            x = layers.UnitNormalization()(Standardised(4, 3, padding="same")(x))
            tokens = layers.Reshape((-1, 4))(layers.Permute((2, 1, 3))(x))
            tokens = layers.Reshape((30, 4))(tokens) + layers.MultiHeadAttention(2, 3)(tokens, tokens)
            x = layers.Conv2DTranspose(2, 3, strides=2, padding="same")(layers.Reshape((5, 6, 4))(tokens))
            return keras.Model(image, layers.UpSampling2D(interpolation="bicubic")(x))

        self.assert_takes_its_own_step(build, self.normal(2, 6, 5, 3))

    def test_volumes_and_lines_take_its_own_step(self) -> None:
        def build() -> keras.Model:
            return keras.Sequential([
                keras.Input((4, 6, 4, 2)), layers.Conv3D(4, 3, padding="same"), layers.BatchNormalization(),
                layers.MaxPooling3D(), layers.UpSampling3D((1, 2, 1)), layers.Cropping3D((0, 1, 0)),
                layers.Reshape((16, 4)), layers.Conv1D(3, 2, padding="causal", dilation_rate=2),
                layers.UpSampling1D(), layers.ZeroPadding1D(), layers.GlobalMaxPooling1D(),
            ])  # fmt: skip

        self.assert_takes_its_own_step(build, self.normal(2, 4, 6, 4, 2))

    @unittest.skipIf(keras.backend.backend() == "tensorflow", "On a CPU, TensorFlow lacks these kernels.")
    def test_channels_first(self) -> None:
        first = {"data_format": "channels_first"}

        def build() -> keras.Model:
            return keras.Sequential([
                keras.Input((2, 8, 6)), layers.Conv2D(4, 3, **first), layers.BatchNormalization(axis=1),
                layers.MaxPooling2D(**first), layers.ZeroPadding2D(**first), layers.UpSampling2D(**first),
                layers.GroupNormalization(2, axis=1), layers.Conv2DTranspose(1, 2, strides=2, **first),
            ])  # fmt: skip

        self.assert_takes_its_own_step(build, self.normal(2, 2, 8, 6))

    @unittest.skipUnless(keras.backend.backend() == "tensorflow", "It calls TensorFlow.")
    def test_layers_that_call_tensorflow_take_its_own_step(self) -> None:
        import tensorflow as tf

        class Block(layers.Layer):
            def build(self, shape):
                self.layer = layers.Conv2D(2, 3, padding="same")
                self.layer.build(shape)

            def call(self, x):
                return tf.concat([tf.nn.swish(self.layer(x)), x], -1)

        def build() -> keras.Model:
            image = keras.Input((None, None, 3))
            pair = [Block()(layers.Conv2D(2, 2, strides=2)(image)), image]
            like = layers.Lambda(lambda v: tf.image.resize(v[0], tf.shape(v[1])[1:3]), output_shape=(None, None, 4))
            return keras.Model(image, layers.Conv2D(1, 1)(like(pair)))

        self.assert_takes_its_own_step(build, self.normal(2, 6, 8, 3))

    @unittest.skipUnless(keras.backend.backend() == "tensorflow", "It calls TensorFlow.")
    def test_batch_norm_beside_calls_of_tensorflow_is_refused_unless_frozen(self) -> None:
        import tensorflow as tf

        class Block(layers.Layer):
            def build(self, shape):
                self.norm = layers.BatchNormalization(name="inner")
                self.norm.build(shape)

            def call(self, x, training=None):
                return tf.nn.swish(self.norm(x, training=training))

        model = keras.Sequential([keras.Input((6, 8, 3)), Block(), layers.Conv2D(1, 1)])
        with self.assertRaisesRegex(ortrain.Error, "'inner' could not follow the statistics"):
            ortrain.export(model, self.normal(2, 6, 8, 3), self.file)
        model.layers[0].norm.trainable = False
        ortrain.export(model, self.normal(2, 6, 8, 3), self.file)

        class Dropping(Block):
            def build(self, shape):
                self.norm = layers.Dropout(0.5)

        model = keras.Sequential([keras.Input((6, 8, 3)), Dropping(name="drops"), layers.Conv2D(1, 1)])
        with self.assertRaisesRegex(ortrain.Error, "what 'drops' would do only in training"):
            ortrain.export(model, self.normal(2, 6, 8, 3), self.file)

    def test_activations_are_its_own(self) -> None:
        names = "elu exponential gelu hard_sigmoid hard_silu leaky_relu log_softmax mish relu relu6 selu sigmoid silu"
        kinds = [layers.Activation(name) for name in f"{names} softmax softplus softsign tanh".split()]
        kinds += [layers.ELU(0.5), layers.ReLU(2, 0.1, 0.5), layers.Softmax((1, 2)), layers.Identity()]
        image = keras.Input((4, 4, 2))
        x = layers.Conv2D(2, 1)(image)
        ortrain.export(keras.Model(image, [kind(x) for kind in kinds]), 3 * self.normal(2, 4, 4, 2), self.file)
        self.assertEqual(len(onnx.load(self.file).graph.output), len(kinds))  # And the export has compared each.

    def test_a_plain_network_moves_its_channels_only_at_the_ends(self) -> None:
        image = keras.Input((None, None, 3))
        x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same")(image)))
        x = layers.Concatenate()([x, layers.UpSampling2D()(layers.Dropout(0.1)(layers.MaxPooling2D()(x))) + x])
        ortrain.export(
            keras.Model(image, layers.Conv2D(2, 1, activation="softmax")(x)), self.normal(1, 8, 8, 3), self.file
        )
        self.assertEqual([node.op_type for node in onnx.load(self.file).graph.node].count("Transpose"), 2)

    def test_several_inputs_and_outputs_keep_their_order(self) -> None:
        scan, kind = keras.Input((None, None, 2), name="scan"), keras.Input((), dtype="int32", name="kind")
        x = layers.Conv2D(4, 1)(scan) * layers.Embedding(5, 4)(kind)[:, None, None]
        net = keras.Model({"scan": scan, "kind": kind}, {"main": x, "aux": layers.MaxPooling2D()(x)})
        file = ortrain.export(net, (self.normal(2, 8, 6, 2), np.array([4, 1])), self.file)
        described = ortrain.load(file).inspect(size=(8, 6))
        self.assertEqual([port["name"] for port in described["inputs"]], ["scan", "kind"])
        self.assertEqual(
            ortrain.load(file).predict(self.normal(1, 8, 6, 2), input=self.saved("kind", [3])).shape, (1, 8, 6, 4)
        )

    def saved(self, name, values):
        np.save(file := self.file.with_name(f"{name}.npy"), np.float32(values))
        return f"{name}={file}"

    def test_a_subclassed_model_keeps_the_outputs_that_exist_only_in_training(self) -> None:
        class Supervised(keras.Model):
            def __init__(self):
                super().__init__()
                self.body = keras.Sequential([layers.Conv2D(4, 3, padding="same"), layers.Dropout(0.5)])
                self.head, self.side = layers.Conv2D(1, 1), layers.Conv2D(1, 1)

            def call(self, x, training=False):
                x = self.body(x, training=training)
                return [self.side(x), self.head(x)] if training else self.head(x)

        net, x = Supervised(), self.normal(2, 8, 8, 1)
        model = ortrain.load(ortrain.export(net, x, self.file))
        self.assertEqual([node.op_type for node in onnx.load(self.file).graph.node].count("Conv"), 3)
        model.fit(x, x, loss="mse", steps=1, output_weights=[1, 1], verbose=False)
        ortrain.load_weights(net, model)
        self.assertNotEqual(net.side.get_weights()[1][0], 0)

    def test_stochastic_depth_drops_and_a_frozen_base_keeps_its_statistics(self) -> None:
        convnext = sys.modules[keras.applications.ConvNeXtTiny.__module__]
        image, base = keras.Input((4, 4, 2)), keras.Sequential([layers.BatchNormalization(), layers.Dropout(0.5)])
        x = convnext.StochasticDepth(0.5)(convnext.LayerScale(1.0, 2)(base(image, training=False)))
        net, x = keras.Model(image, x), self.normal(8, 4, 4, 2)
        self.assert_drops(ortrain.load(ortrain.export(net, x, self.file)), x, x)
        kinds = [node.op_type for node in onnx.load(self.file).graph.node]
        self.assertEqual((kinds.count("BatchNormalization"), kinds.count("Dropout")), (0, 1))

    def test_what_cannot_be_converted_is_named(self) -> None:
        class Hidden(layers.Layer):
            def build(self, shape):
                self.gains = [self.add_weight((), name="gain")]

            def call(self, x):
                return x * ops.exp(self.gains[0])

        def export(layer):
            ortrain.export(keras.Sequential([keras.Input((4, 4, 1)), layer]), np.ones((1, 4, 4, 1)), self.file)

        with self.assertRaisesRegex(ortrain.Error, "cannot convert .* in the layer 'mine'"):
            export(layers.Lambda(lambda x: ops.fft((x, x))[0], name="mine"))
        with self.assertRaisesRegex(ortrain.Error, "gain', so it would not train"):
            export(Hidden())
        with self.assertRaisesRegex(ortrain.Error, "what 'random' would do only in training.* augment="):
            export(layers.RandomRotation(0.1, name="random"))
        image = keras.Input((4, 4, 1))
        ortrain.export(keras.Model(image, layers.RandomFlip()(image, training=False)), np.ones((1, 4, 4, 1)), self.file)

    def test_random_layers_draw_as_its_own_do(self) -> None:
        class Offsets(layers.Layer):
            def build(self, shape):
                self.offsets = self.add_weight((shape[1],), "zeros")

            def call(self, x):
                return x + self.offsets

        x = np.full((1, 16384), -0.5, np.float32)
        for layer in (layers.GaussianNoise(0.3), layers.GaussianDropout(0.3), layers.AlphaDropout(0.3)):
            with self.subTest(layer.name):
                ortrain.export(keras.Sequential([keras.Input(x.shape[1:]), layer, Offsets()]), x, self.file)
                self.assert_draws_alike(x, ops.convert_to_numpy(layer(x, training=True)))

    def test_dropout_that_is_called_only_in_training_is_kept(self) -> None:
        class Block(layers.Layer):
            def __init__(self):
                super().__init__()
                self.layer, self.dropout = layers.Conv2D(2, 1), layers.Dropout(0.5)

            def call(self, x, training=None):
                return self.dropout(self.layer(x), training=True) if training else self.layer(x)

        x = self.normal(2, 4, 4, 2)
        net = keras.Sequential([keras.Input((4, 4, 2)), Block()])
        self.assert_drops(ortrain.load(ortrain.export(net, x, self.file)), x, x)

    def test_noise_does_not_hide_that_a_model_takes_raw_pixels(self) -> None:
        steps = [layers.GaussianNoise(1.0), layers.Dropout(0.1), layers.Rescaling(1 / 255), layers.Conv2D(1, 1)]
        ortrain.export(keras.Sequential([keras.Input((None, None, 1)), *steps]), self.normal(1, 4, 4, 1), self.file)
        self.assertIn("raw pixels", str(ortrain.load(self.file).inspect()))

    def test_the_script_writes_what_the_module_does(self) -> None:
        steps = [layers.Rescaling(0.01), layers.RandomFlip(name="flips"), layers.Conv2D(2, 1)]
        net = keras.Sequential([keras.Input((4, 4, 1), dtype="uint8"), *steps])
        net.save(saved := self.file.with_name("net.keras"))
        done = subprocess.run([sys.executable, "-B", SCRIPT, saved, self.file], check=True, capture_output=True)
        self.assertIn(b"what 'flips' would do only in training", done.stderr)
        x = np.arange(16, dtype=np.uint8).reshape(1, 4, 4, 1)
        np.testing.assert_allclose(
            ortrain.load(self.file).predict(x), ops.convert_to_numpy(net(x, training=False)), atol=1e-5
        )
        ortrain.load_weights(net, self.file)


if __name__ == "__main__":
    unittest.main()
