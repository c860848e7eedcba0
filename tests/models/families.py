"""Full-size networks from torchvision, timm, segmentation_models_pytorch and MONAI, against PyTorch.

./run test-families [WORD...] takes those whose names hold one of the words, or all.
"""

import copy
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import segmentation_models_pytorch as smp
import timm
import torch
import torchvision
from monai.networks import nets
from onnx import numpy_helper

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "models/export"))
from from_pytorch import export  # noqa: E402

THREE_BANDS = ["--devices", "cpu:0,cpu:1,cpu:2", "--strategy", "spatial"]
# The shape at export, and the one that is then run.
PICTURE = (3, 64, 64), (3, 128, 96)
VOLUME = (1, 32, 32, 32), (1, 48, 32, 16)


def fixed(*shape):
    return shape, shape


def decoder(kind, encoder, **options):
    return lambda: kind(encoder, encoder_weights=None, classes=2, **options)


def from_torchvision(name):
    return lambda: FirstOutput(torchvision.models.get_model(name, weights_backbone=None, num_classes=2))


class FirstOutput(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)["out"]


FAMILIES = {
    "unet-resnet50": (decoder(smp.Unet, "resnet50"), *PICTURE),
    "unet-mobilenet-scse": (decoder(smp.Unet, "mobilenet_v2", decoder_attention_type="scse"), *PICTURE),
    "unet-efficientnet": (decoder(smp.Unet, "tu-efficientnet_b0"), *PICTURE),
    "unet-convnext": (decoder(smp.Unet, "tu-convnext_tiny"), *PICTURE),
    "unet-densenet": (decoder(smp.Unet, "densenet121"), *PICTURE),
    "unet++": (decoder(smp.UnetPlusPlus, "resnet18"), *PICTURE),
    "fpn-resnext": (decoder(smp.FPN, "resnext50_32x4d"), *PICTURE),
    "linknet": (decoder(smp.Linknet, "resnet18"), *PICTURE),
    "manet": (decoder(smp.MAnet, "resnet18"), *PICTURE),
    "pspnet": (decoder(smp.PSPNet, "resnet34"), *fixed(3, 96, 96)),
    "deeplabv3+": (decoder(smp.DeepLabV3Plus, "resnet34"), *PICTURE),
    "segformer": (decoder(smp.Segformer, "mit_b0"), *PICTURE),
    "torchvision-deeplabv3": (from_torchvision("deeplabv3_mobilenet_v3_large"), *PICTURE),
    "torchvision-fcn": (from_torchvision("fcn_resnet50"), *PICTURE),
    "torchvision-lraspp": (from_torchvision("lraspp_mobilenet_v3_large"), *PICTURE),
    "nnunet": (lambda: nets.DynUNet(3, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3), *VOLUME),
    "vnet": (lambda: nets.VNet(3, 1, 2), *VOLUME),
    "segresnet": (lambda: nets.SegResNet(3, 16, 1, 2), *VOLUME),
    "attention-unet": (lambda: nets.AttentionUnet(2, 3, 2, (32, 64, 128, 256), (2, 2, 2)), *PICTURE),
    "unetr": (lambda: nets.UNETR(3, 2, 64, hidden_size=384, mlp_dim=768, spatial_dims=2), *fixed(3, 64, 64)),
    "swin-unetr": (lambda: nets.SwinUNETR(3, 2, spatial_dims=2), *fixed(3, 64, 64)),
}


def ortrain(*words):
    result = subprocess.run([ROOT / "build/bin/ortrain", *map(str, words)], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr.strip()


def distance(got, expected):
    assert got.shape == expected.shape, f"{got.shape} is not {expected.shape}"
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def infer(model, x, folder, *options):
    np.save(folder / "x.npy", x.numpy())
    ortrain("infer", model, folder / "x.npy", "--out", folder / "out.npy", *options)
    return np.load(folder / "out.npy")


def gradients_by_pytorch(net, x, y):
    """With batch statistics, and with nothing dropped."""
    net = copy.deepcopy(net).to(x.dtype).eval()
    for layer in net.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            layer.train()
    torch.nn.functional.mse_loss(net(x), y).backward()
    return {name: value.grad.numpy() for name, value in net.named_parameters() if value.grad is not None}


def gradients_by_ortrain(model, x, y, folder):
    np.save(folder / "x.npy", x.numpy())
    np.save(folder / "y.npy", y.numpy())
    step = ["--loss", "mse", "--optimizer", "sgd", "--lr", 1, "--steps", 1, "--no-dropout", "--algorithm", "direct"]
    data = ["--images", folder / "x.npy", "--targets", folder / "y.npy"]
    ortrain("train", model, *data, *step, *THREE_BANDS, "--out", folder / "run", "--overwrite")
    before, after = (
        {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(file).graph.initializer}
        for file in (model, folder / "run/last.onnx")
    )
    return {name: before[name] - after[name] for name in before.keys() & after.keys()}


def check_family(make, exported_shape, shape, folder):
    torch.manual_seed(0)
    net, example, x = make().eval(), torch.randn(2, *exported_shape), torch.randn(3, *shape)
    with torch.no_grad():
        # As after training: no two tensors are equal, so the exporters keep them all under their own names.
        for value in net.parameters():
            value += 0.01 * torch.randn_like(value)
        expected = net(x)
    kept, plain = folder / "kept.onnx", folder / "plain.onnx"
    export(net, example, kept, free_sizes=exported_shape != shape)
    torch.onnx.export(net, (example,), plain, dynamo=True, verbose=False)
    errors = [distance(infer(model, x, folder, *THREE_BANDS), expected.numpy()) for model in (kept, plain)]
    assert max(errors) < 1e-4, f"the outputs of the two exports are off by {errors}"

    y = torch.randn_like(expected)
    exact = gradients_by_pytorch(net, x.double(), y.double())
    got = gradients_by_ortrain(kept, x, y, folder)
    largest = max(np.linalg.norm(gradient) for gradient in exact.values())
    for name, gradient in exact.items():
        assert np.linalg.norm(gradient) < 1e-4 * largest or distance(got[name], gradient) < 0.5, f"{name} is wrong"
    ours, theirs = (
        distance(*(np.concatenate([each[name].ravel() for name in exact]) for each in (gradients, exact)))
        for gradients in (got, gradients_by_pytorch(net, x, y))
    )
    # Rounding tips ReLUs, so float32 is held to what PyTorch's own float32 achieves.
    assert ours < max(1e-2, 4 * theirs), f"the gradient is off by {ours:.1e}, and PyTorch's by {theirs:.1e}"
    began = time.perf_counter()
    ortrain("profile", kept, "--size", "x".join(map(str, shape[1:])))
    seconds = time.perf_counter() - began
    return f"output {max(errors):.0e}, gradient {ours:.0e} (PyTorch {theirs:.0e}), planned in {seconds:.1f} s"


def check_pretrained(folder):
    torch.manual_seed(0)
    net, x = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), torch.randn(2, 3, 224, 224)
    torch.onnx.export(net, (x,), folder / "model.onnx", dynamo=True, input_names=["x"], verbose=False)
    expected = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"x": x.numpy()})[0]
    error = distance(infer(folder / "model.onnx", x, folder), expected)
    assert error < 1e-4, f"off by {error:.1e}"
    return f"output {error:.0e} from ONNX Runtime's"


def main(words):
    warnings.simplefilter("ignore")
    checks = {name: lambda folder, row=row: check_family(*row, folder) for name, row in FAMILIES.items()}
    failures = 0
    for name, check in (checks | {"pretrained-resnet18": check_pretrained}).items():
        if words and not any(word in name for word in words):
            continue
        with tempfile.TemporaryDirectory() as folder:
            try:
                print(f"{name:24}{check(Path(folder))}", flush=True)
            except Exception as fault:
                failures += 1
                print(f"{name:24}FAILED: {fault!r:.600}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
