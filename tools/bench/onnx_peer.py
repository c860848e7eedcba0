"""ONNX Runtime's and OpenVINO's side of the race. Each is imported only when it runs."""

import argparse
from collections.abc import Callable

import numpy as np
from timing import report

Predict = Callable[[object], object]


def open_onnxruntime(file: str, threads: int) -> Predict:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, settings, providers=["CPUExecutionProvider"])
    return lambda image: session.run(None, {session.get_inputs()[0].name: image})


def open_openvino(file: str, threads: int) -> Predict:
    import openvino

    # Left alone, it would compute in bf16 where the processor can.
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(file, "CPU", settings).create_infer_request()
    return lambda image: request.infer([image])


def main() -> None:
    openers = {"onnxruntime": open_onnxruntime, "openvino": open_openvino}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=openers)
    parser.add_argument("--file", required=True)
    parser.add_argument("--shape", type=int, nargs="+", required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    options = parser.parse_args()
    predict = openers[options.peer](options.file, options.threads)
    image = np.random.default_rng(0).random(options.shape, np.float32)
    report(lambda: predict(image), options.steps)


if __name__ == "__main__":
    main()
