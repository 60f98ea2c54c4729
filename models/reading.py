"""Opening a model of either format."""

import os

from ..tensors.errors import TensoropError, about
from ..tensors.files import refuse_lfs_pointer
from ..tensors.formats.contents import File
from .graph import Graph


def open_model(path: str) -> Graph:
    with about(path):
        if os.path.exists(path) and not os.path.isfile(path):
            raise TensoropError("is not a file; a model is an .onnx or a .tflite file")
        with open(path, "rb") as stream:
            file = File.of(stream)
        head = file.content[:64].tobytes()
        refuse_lfs_pointer(head)
        if head.startswith((b"PK", b"\x93NUMPY")):
            raise TensoropError("holds tensors; the model comes first, as an .onnx or .tflite file")
        if head[4:8] == b"TFL3":
            from .tflite_reader import read_tflite

            return read_tflite(file)
        from .onnx_reader import read_onnx

        return read_onnx(file)
