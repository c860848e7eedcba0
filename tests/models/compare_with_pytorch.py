"""Exports a small network with models/export/from_pytorch.py, and compares ortrain's training step with PyTorch's.

./run build && ./run peers python tests/models/compare_with_pytorch.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import nn

ROOT = Path(__file__).resolve().parents[2]
RATE = 0.5


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8, momentum=0.25), nn.GELU(), nn.Dropout(0.5)
        )
        self.up = nn.Sequential(nn.GroupNorm(2, 8), nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(8, 2, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.up(self.down(x))


def main(folder: Path) -> None:
    torch.manual_seed(0)
    model, x, y = Network(), torch.randn(3, 3, 12, 20), torch.randn(3, 2, 12, 20)
    torch.save(model.state_dict(), folder / "state.pt")
    script, exported = ROOT / "models/export/from_pytorch.py", folder / "model.onnx"
    export = [f"{Path(__file__).stem}:Network", exported, "--shape", "3", "8", "8", "--weights", folder / "state.pt"]
    subprocess.run([sys.executable, "-B", script, *export], cwd=Path(__file__).parent, check=True)
    assert {"BatchNormalization", "Dropout"} <= {node.op_type for node in onnx.load(exported).graph.node}

    np.save(folder / "x.npy", x.numpy())
    np.save(folder / "y.npy", y.numpy())
    step = f"--images x.npy --targets y.npy --loss mse --optimizer sgd --lr {RATE} --steps 1 --no-dropout --out run"
    subprocess.run([ROOT / "build/bin/ortrain", "train", exported, *step.split()], cwd=folder, check=True)
    trained = {t.name: numpy_helper.to_array(t) for t in onnx.load(folder / "run/last.onnx").graph.initializer}

    model.down[3].eval()
    nn.functional.mse_loss(model(x), y).backward()
    torch.optim.SGD(model.parameters(), RATE).step()
    for name, expected in [*model.named_parameters(), ("down.1.running_mean", model.down[1].running_mean)]:
        np.testing.assert_allclose(trained[name], expected.detach().numpy(), atol=1e-5, err_msg=name)
    print("One step of ortrain matches one step of PyTorch.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
