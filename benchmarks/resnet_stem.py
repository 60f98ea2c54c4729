"""ResNet-18's first convolution, straight from its checkpoint, on every backend and in PyTorch."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file


def tensorop(*arguments):
    subprocess.run([sys.executable, "-m", "tensorop", *map(str, arguments)], check=True)


def main(folder):
    checkpoint = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    x, y, theirs = (folder / f"{name}.npy" for name in ("x", "y", "torch"))
    tensorop("run", "random", "--shape", "1,3,224,224", "--range=-2.5,2.5", "-o", x)
    image, weights = torch.from_numpy(np.load(x)), load_file(checkpoint)["conv1.weight"]
    np.save(theirs, torch.conv2d(image, weights, stride=2, padding=3).numpy())

    layer = ("conv2d", x, f"{checkpoint}:conv1.weight", "--stride", 2, "--pad", 3)
    print("PyTorch against the reference", flush=True)
    tensorop("validate", *layer, "--actual", theirs)
    for backend in ("reference", "numba", "opencl"):
        print(f"{backend} against the reference, then against PyTorch", flush=True)
        tensorop("validate", *layer, "--backend", backend)
        tensorop("run", *layer, "--backend", backend, "-o", y)
        tensorop("compare", y, theirs, "--atol", 2e-5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
