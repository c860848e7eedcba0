"""Train and run ONNX models on images of any size, over any number of devices.

model = ortrain.load("unet.onnx")
model.fit("data/images", "data/masks", loss="bce+dice", crop=(256, 256), epochs=20)
model.predict_to("new_images", "predicted")
"""

from ._core import Error, version
from .frameworks import export, load_weights
from .model import Callback, Metrics, Model, load, new_unet

__version__ = version()
__all__ = ["Callback", "Error", "Metrics", "Model", "export", "load", "load_weights", "new_unet"]
