"""Compares the ONNX and LiteRT exports of a run of `image.mnist.LeNet5` with its own predictions.

    python benchmarks/exports.py RUN MNIST

It writes the four exports into RUN, and prints a line of JSON for each, on MNIST's test pictures.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter

import lingo
from lingo.tasks.image import mnist_files

EXPORTS = {
    "model.onnx": ("onnx", False),
    "model.int8.onnx": ("onnx", True),
    "model.tflite": ("litert", False),
    "model.int8.tflite": ("litert", True),
}


def Probabilities(path: Path, pixels: np.ndarray) -> np.ndarray:
    if path.suffix == ".onnx":
        return onnxruntime.InferenceSession(path).run(["probs"], {"pixels": pixels})[0]
    return Interpreter(str(path)).get_signature_runner("pixels")(pixels=pixels)["probs"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("mnist", type=Path)
    given = parser.parse_args()
    run = lingo.Load(given.run)
    images, labels = mnist_files.Load(given.mnist, "x_test", "y_test")
    lines = run.Predict(arrays=list(images))
    predicted = np.array([int(line["label"]) for line in lines])
    probabilities = np.array([line["probability"] for line in lines])
    print(json.dumps({"served_by": "predict", "accuracy": np.mean(predicted == labels)}))
    for name, (export_format, int8) in EXPORTS.items():
        run.Export(export_format, int8=int8)
        path, batches = given.run / "export" / name, np.array_split(np.float32(images), 20)
        probs = np.concatenate([Probabilities(path, batch) for batch in batches])
        figures = {
            "served_by": name,
            "accuracy": np.mean(probs.argmax(1) == labels),
            "other_labels": int(np.sum(probs.argmax(1) != predicted)),
            "largest_difference": np.abs(probs.max(1) - probabilities).max(),
            "kilobytes": path.stat().st_size // 1024,
        }
        print(json.dumps(figures))


if __name__ == "__main__":
    main()
