"""Round trips with PyTorch: ./run test-frameworks."""

import unittest
import warnings
from unittest import mock

import numpy as np
import onnx
import ortrain
import torch
from round_trips import RoundTripTest
from torch import nn


class PyTorchTest(RoundTripTest):
    def setUp(self) -> None:
        super().setUp()
        torch.manual_seed(0)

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

    def test_several_inputs_and_outputs(self) -> None:
        class Conditioned(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer, self.table = nn.Conv2d(3, 4, 3, padding=1), nn.Embedding(5, 4)

            def forward(self, image, prompt, step):
                x = self.layer(torch.cat([image, prompt], 1)) + self.table(step)[:, :, None, None]
                return {"pixels": x, "means": x.mean((2, 3))}

        net, examples = Conditioned(), (torch.randn(2, 2, 8, 6), torch.randn(2, 1, 8, 6), torch.tensor([4, 1]))
        model = ortrain.load(ortrain.export(net, examples, self.file))
        self.assertEqual([port["name"] for port in model.inspect()["outputs"]], ["output", "output2"])
        for number in (2, 3):
            np.save(self.file.with_name(f"{number}.npy"), examples[number - 1].float())
        further = [f"input{number}={self.file.with_name(f'{number}.npy')}" for number in (2, 3)]
        y = torch.randn(2, 4, 8, 6)
        model.fit(examples[0], y, input=further, loss="mse", optimizer="sgd", lr=1, steps=1, verbose=False)
        (net(*examples)["pixels"] - y).square().mean().backward()
        expected = (net.table.weight - net.table.weight.grad).detach()
        np.testing.assert_allclose(model.weights()["table.weight"], expected, atol=1e-5)

    def test_outputs_that_exist_only_in_training_are_kept_and_train(self) -> None:
        class Supervised(nn.Module):
            def __init__(self, ending):
                super().__init__()
                self.body = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4))
                self.head, self.side, self.ending = nn.Conv2d(4, 1, 1), nn.Conv2d(4, 1, 1), ending

            def forward(self, x):
                x = self.body(x)
                return self.ending(self.head(x), self.side(x)) if self.training else self.head(x)

        class Squashed(Supervised):
            def forward(self, x):
                return super().forward(x) if self.training else super().forward(x).tanh()

        x, y = torch.randn(2, 1, 8, 8), torch.randn(2, 1, 8, 8)
        for net, squash in (
            (Supervised(lambda main, side: [side, main]), nn.Identity()),
            (Supervised(lambda main, side: torch.stack([main, side], 1)), nn.Identity()),
            (Squashed(lambda main, side: {"main": main, "side": side}), nn.Tanh()),
        ):
            model = ortrain.load(ortrain.export(net.eval(), x, self.file))
            model.fit(x, y, loss="mse", optimizer="sgd", lr=0.1, steps=1, output_weights=[1, 1], verbose=False)
            features = net.train().body(x)
            ((squash(net.head(features)) - y).square().mean() + (net.side(features) - y).square().mean()).backward()
            torch.optim.SGD(net.parameters(), lr=0.1).step()
            for name in ("side.weight", "head.weight", "body.0.weight", "body.1.running_mean"):
                np.testing.assert_allclose(model.weights()[name], net.state_dict()[name], atol=1e-5, err_msg=name)

    def test_dropout_as_a_function_is_kept_and_other_draws_are_named(self) -> None:
        class Dropping(nn.Conv2d):
            def forward(self, x):
                return nn.functional.dropout2d(super().forward(x), 0.5, self.training)

        class Noisy(nn.Module):
            def forward(self, x):
                return x + torch.rand(x.shape) if self.training else x

        x = torch.randn(4, 1, 8, 8)
        with self.assertWarnsRegex(UserWarning, "what '1' would do only in training"):
            ortrain.export(nn.Sequential(Dropping(1, 8, 1), Noisy(), nn.Conv2d(8, 1, 1)), x, self.file)
        self.assert_drops(ortrain.load(self.file), x.numpy(), x.numpy())

    def test_random_layers_draw_as_its_own_do(self) -> None:
        class Noisy(nn.Module):
            def forward(self, x):
                return x + 0.3 * torch.randn_like(x) if self.training else x

        class Watched(nn.Module):
            def __init__(self, layer):
                super().__init__()
                self.layer, self.offsets = layer, nn.Parameter(torch.zeros(x.shape))

            def forward(self, x):
                return self.layer(x) + self.offsets

        x = torch.full((1, 4096, 2, 2), -0.5)
        for layer in (nn.AlphaDropout(0.3), nn.FeatureAlphaDropout(0.3), nn.RReLU(0.1, 0.6), Noisy()):
            with self.subTest(layer), warnings.catch_warnings(action="error", category=UserWarning):
                ortrain.export(Watched(layer).eval(), x, self.file)
                self.assert_draws_alike(x.numpy(), layer.train()(x).numpy())

    def test_dropout_within_attention_is_kept(self) -> None:
        class Attending(nn.Module):
            def __init__(self, attend):
                super().__init__()
                self.attention, self.attend = nn.MultiheadAttention(4, 2, dropout=0.5, batch_first=True), attend

            def forward(self, x):
                tokens = x.flatten(2).transpose(1, 2)
                return self.attend(self, tokens).transpose(1, 2).reshape(x.shape)

        class Squashed(nn.Sequential):
            def forward(self, x):
                return super().forward(x) if self.training else super().forward(x).tanh()

        def by_function(self, x):
            x = self.attention.out_proj(x)[:, None]
            return nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5 * self.training)[:, 0]

        x = torch.randn(2, 4, 4, 4)
        for net in (
            Attending(lambda self, x: self.attention(x, x, x)[0]),
            Attending(lambda self, x: self.attention(x, x, x, need_weights=False)[0]),
            Attending(by_function),
            Squashed(Attending(by_function)),
        ):
            with warnings.catch_warnings(action="error", category=UserWarning):
                ortrain.export(net, x, self.file)
            self.assertEqual([node.op_type for node in onnx.load(self.file).graph.node].count("Dropout"), 1)
            self.assert_drops(ortrain.load(self.file), x.numpy(), x.numpy())

    def test_buffers_and_statistics_that_are_set_aside_stay(self) -> None:
        class Gained(nn.Conv2d):
            def forward(self, x):
                return super().forward(x) * self.gain

        net, x = nn.Sequential(Gained(1, 3, 1), nn.BatchNorm2d(3).eval()), torch.randn(2, 1, 8, 8)
        net[0].register_buffer("gain", torch.rand(3, 1, 1))
        model = ortrain.load(ortrain.export(net, x, self.file))
        self.assertEqual(set(model.weights()), {"0.weight", "0.bias", "1.weight", "1.bias"})

    def test_warping_takes_pytorchs_step(self) -> None:
        class Warp(nn.Module):
            def __init__(self, axes, options):
                super().__init__()
                layer = nn.Conv2d if axes == 2 else nn.Conv3d
                self.features, self.flow, self.options = layer(1, 3, 1), layer(3, axes, 1), options
                self.pose = nn.Parameter(1.2 * torch.eye(axes, axes + 1)[None])

            def forward(self, x):
                x, aligned = self.features(x), self.options[2]
                grid = nn.functional.affine_grid(self.pose.expand(x.shape[0], -1, -1), x.shape, aligned)
                return nn.functional.grid_sample(x, grid + 0.3 * self.flow(x).movedim(1, -1), *self.options)

        for axes, *options in (
            (2, "bilinear", "zeros", False), (2, "bicubic", "border", True), (2, "bicubic", "reflection", False),
            (3, "bilinear", "reflection", True), (3, "bilinear", "border", False), (3, "nearest", "zeros", False),
        ):  # fmt: skip
            net, x = Warp(axes, options), torch.randn(2, 1, *(6, 9, 7)[:axes])
            model, y = ortrain.load(ortrain.export(net, x[:1, :, :4], self.file)), torch.randn(2, 3, *x.shape[2:])
            model.fit(x, y, loss="mse", optimizer="sgd", lr=0.1, steps=1, verbose=False)
            nn.functional.mse_loss(net(x), y).backward()
            torch.optim.SGD(net.parameters(), lr=0.1).step()
            for name, values in net.state_dict().items():
                np.testing.assert_allclose(model.weights()[name], values, atol=1e-5, err_msg=f"{name} with {options}")

    def test_scripted_and_reparametrised_models_and_transformers_export(self) -> None:
        x = torch.randn(2, 4, 8)
        for net in (
            torch.jit.script(nn.Sequential(nn.Conv1d(4, 2, 3), nn.BatchNorm1d(2))),
            nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 2, 3)),
            nn.Sequential(nn.Conv1d(4, 4, 1), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)),
        ):
            names = ortrain.load(ortrain.export(net, x, self.file)).weights().keys()
            self.assertLessEqual(dict(net.named_parameters()).keys(), names)

    def test_a_framework_that_is_too_old_is_named(self) -> None:
        with mock.patch.object(torch, "__version__", "1.13.1+cpu"), self.assertRaisesRegex(ortrain.Error, "or later"):
            ortrain.export(nn.Conv2d(1, 1, 1), torch.randn(1, 1, 8, 8), self.file)

    def test_an_export_that_differs_is_refused(self) -> None:
        class Moody(nn.Conv2d):
            def forward(self, x: torch.Tensor) -> torch.Tensor:
                return super().forward(x) * (2 if torch.onnx.is_in_onnx_export() else 1)

        with self.assertRaisesRegex(ortrain.Error, "differs"):
            ortrain.export(Moody(1, 1, 1), torch.randn(1, 1, 8, 8), self.file)
        self.assertEqual(list(self.file.parent.iterdir()), [])


if __name__ == "__main__":
    unittest.main()
