"""Train and run ONNX models on images of any size, over any number of devices.

model = ortrain.load("unet.onnx")
model.fit("data/images", "data/masks", loss="bce+dice", crop=(256, 256), epochs=20)
model.predict_to("new_images", "predicted")
"""

import os
import sys
from pathlib import Path

from ._core import Error, version
from .frameworks import export, load_weights
from .model import Callback, Metrics, Model, load, new_unet

# NVIDIA's wheels may be in any folder of the path, as with a user's or a layered environment. The library looks there.
if _wheels := [folder for folder in sys.path if Path(folder, "nvidia", "cu13").is_dir()]:
    os.environ.setdefault("ORTRAIN_NVIDIA_WHEELS", str(Path(_wheels[0]).absolute()))

__version__ = version()
__all__ = ["Callback", "Error", "Metrics", "Model", "export", "load", "load_weights", "new_unet"]
