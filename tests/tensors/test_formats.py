"""Other libraries' files, as those libraries write them, and then damaged."""

import collections
import gzip
import io
import json
import os
import pickle
import resource
import struct
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from safetensors.numpy import load, save

from tensorop import TensoropError, compare
from tensorop.models.reading import open_model
from tensorop.tensors.dtypes import UINT8
from tensorop.tensors.files import load_tensor, open_file
from tensorop.tensors.formats import pickles

WRITTEN = Path(__file__).with_name("written")
X = np.float32([[0.5, -1.25, 2], [3, 0, -6]])
CODES = np.where(np.arange(64) % 32, np.arange(64), 127).reshape(2, 32)
# As exportJSONOutput in TensorRT's samples prints it.
TRTEXEC = """[
  { "name" : "y"
  , "dimensions" : "1x2x3"
  , "values" : [ 0.5, -1.25, 2, 3, 0, -6 ]
  }
, { "name" : "odd"
  , "dimensions" : "3"
  , "values" : [ -nan, inf, 1e-05 ]
  }
]
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("reference", "dtype", "values"),
    [
        ("tensor.pt", "float32", X),
        ("transposed.pt", "float32", X),
        ("protocol4.pt:x", "float32", X),
        ("legacy.pth:half", "float16", X),
        ("legacy.pth:row", "float32", X[1]),
        ("state_dict.bin:0.weight", "float32", X),
        ("module.pt:0.weight", "float32", X),
        ("checkpoint.pt:model.parameter", "bfloat16", X),
        ("checkpoint.pt:model.float8", "float8_e4m3fn", X),
        ("checkpoint.pt:model.column", "float32", X[:, 1]),
        ("checkpoint.pt:model.expanded", "float32", X[[0, 0]]),
        ("checkpoint.pt:model.negated", "float32", -X),
        ("checkpoint.pt:model.codes", "int8", X),
        ("checkpoint.pt:history.0", "bool", X > 0),
        ("checkpoint.pt:history.1", "int64", 7),
        ("checkpoint.pt:history.2", "float32", np.empty((0, 2))),
        ("checkpoint.pt:numpy", "float32", X),
        ("polygraphy-outputs.json:y", "float32", X),
        ("polygraphy-outputs.json:torch", "float32", X),
        ("polygraphy-inputs.json:1/x", "float32", -X),
        ("dense.tflite:dense/kernel", "int8", X),
        ("dense.tflite:dense/bias", "int32", [1, -2]),
        ("weights.gguf:x", "float32", X),
        ("weights.gguf:half", "float16", X),
        ("weights.gguf:bfloat", "bfloat16", X),
        ("weights.gguf:q8_0", "int8", CODES),
        ("unusual.safetensors:x", "float32", X),
    ],
)
def test_files_that_other_libraries_wrote_are_read_under_any_name(reference, dtype, values):
    file, colon, name = reference.partition(":")
    Path("dump.bin").write_bytes((WRITTEN / file).read_bytes())
    for path in (WRITTEN / file, "dump.bin"):
        tensor = load_tensor(f"{path}{colon}{name}")
        assert tensor.dtype.name == dtype
        np.testing.assert_array_equal(tensor.real_values(), np.float64(values), strict=True)


def test_trtexec_json_with_the_values_that_json_lacks(cli):
    Path("out.json").write_text(TRTEXEC)
    np.savez("e.npz", y=X[None], odd=np.float16([np.nan, np.inf, 1e-5]))
    cli("compare out.json e.npz")
    cli("compare e.npz out.json")
    np.testing.assert_array_equal(load_tensor("out.json:y"), X[None], strict=True)


def test_nothing_in_a_pytorch_file_is_run():
    class Command:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    with zipfile.ZipFile("x.pt", "w") as archive:
        archive.writestr("x/data.pkl", pickle.dumps({"x": Command()}, 2))
    assert open_file("x.pt").names == [] and not os.path.exists("ran")


@pytest.mark.parametrize("protocol", [2, 5])
def test_numbers_beside_the_tensors_are_named_as_left_out(protocol):
    weights = collections.OrderedDict(x=np.asfortranarray(X))
    weights._metadata = {"version": 1}
    saved = {"model": weights, "run": {"loss": np.float32(2), "y": X.tolist()}, "step": 3}
    with zipfile.ZipFile("x.pt", "w") as archive:
        archive.writestr("x/data.pkl", pickle.dumps(saved, protocol))
    report = compare("x.pt", X)
    assert report and [item.name for item in report.left_out] == ["run.loss", "run.y", "step"]
    assert "x.pt:run.loss" in str(compare(".", "."))
    assert not compare("x.pt:model.x", X).left_out
    assert not compare(WRITTEN / "module.pt", X).left_out


def test_pytorch_shards():
    os.symlink(WRITTEN / "legacy.pth", "part-1.bin")
    os.symlink(WRITTEN / "state_dict.bin", "part-2.bin")
    shards = {"x": "part-1.bin", "0.weight": "part-2.bin"}
    Path("pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    assert compare(".", {"x": X, "0.weight": X}).counts["passed"] == 2


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@given(PLAIN, st.integers(2, 5))
def test_the_pickle_parser_agrees_with_python(value, protocol):
    def plain(parsed):
        if isinstance(parsed, pickles.Object):
            return {key: plain(item) for key, item in parsed.items}
        return list(map(plain, parsed)) if isinstance(parsed, list) else parsed

    shared = [value, collections.OrderedDict(again=value)]
    assert plain(pickles.parse(io.BytesIO(pickle.dumps(shared, protocol)))[0]) == shared


@pytest.mark.parametrize("name", ["output_0.pb", "y.tensorproto", "y"])
@pytest.mark.parametrize("dtype", [np.float32, np.int64, ml_dtypes.bfloat16, bool])
def test_onnx_tensors(name, dtype):
    x = X.astype(dtype)
    kind = helper.np_dtype_to_tensor_dtype(x.dtype)
    for proto in (numpy_helper.from_array(x), helper.make_tensor("y", kind, x.shape, x.ravel())):
        onnx.save_tensor(proto, name, "protobuf")
        np.testing.assert_array_equal(load_tensor(name), x, strict=True)


def onnx_model():
    nodes = [
        helper.make_node("Constant", [], ["scale"], value=numpy_helper.from_array(X[0])),
        helper.make_node("Constant", [], ["shape"], value=numpy_helper.from_array(np.int64([6]))),
    ]
    weights = [numpy_helper.from_array(X, "w"), numpy_helper.from_array(-X, "v")]
    return helper.make_model(helper.make_graph(nodes, "g", [], [], weights))


@pytest.mark.parametrize("external", [False, True])
def test_onnx_weights(external):
    os.mkdir("m")
    options = {"location": "weights.bin", "size_threshold": 0}
    onnx.save(onnx_model(), "m/model.onnx", save_as_external_data=external, **options)
    for reference in ("m/model.onnx", "m"):
        report = compare(reference, {"w": X, "v": -X, "scale": X[0]})
        assert report.counts["passed"] == 3 and report and not report.left_out


def test_external_data_stays_inside_the_folder():
    model = onnx_model()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "../secret")
    Path("m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(TensoropError, match="outside its folder"):
        load_tensor("m.onnx:w")


def test_a_missing_library_is_named_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tflite", None)
    with pytest.raises(TensoropError, match=r"needs the tflite package.*`all`"):
        open_file(WRITTEN / "dense.tflite")


def test_replay_names_onnx_where_protobuf_is_missing_too(monkeypatch):
    for name in ("onnx", "google.protobuf.message"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(TensoropError, match=r"needs the onnx package.*`all`"):
        open_model(str(Path(__file__).parents[2] / "samples/demo/model.onnx"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (gzip.compress(X.tobytes(), mtime=0), "compressed"),
        (pickle.dumps(X), "a pickle"),
        (b"\x89HDF\r\n\x1a\n" + bytes(99), "HDF5"),
    ],
    ids=["gzip", "pickle", "hdf5"],
)
def test_a_known_format_is_raw_only_on_request(content, words):
    Path("x.bin").write_bytes(content)
    with pytest.raises(TensoropError, match=words):
        load_tensor("x.bin", UINT8)
    assert load_tensor("x.bin:raw", UINT8).shape == (len(content),)


def test_raw_codes_that_begin_like_a_protobuf():
    Path("x.bin").write_bytes(bytes([16, 1, 74, 0]))
    assert load_tensor("x.bin", UINT8).data.tolist() == [16, 1, 74, 0]


def test_headers_that_their_libraries_read():
    content = save({"x": X})
    size = int.from_bytes(content[:8], "little")
    spaced = (size + 8).to_bytes(8, "little") + b" " * 8 + content[8:]
    Path("x.safetensors").write_bytes(spaced)
    assert np.array_equal(load_tensor("x.safetensors"), load(spaced)["x"])
    np.save("x.npy", X)
    Path("x.npy").write_bytes(Path("x.npy").read_bytes().replace(b"'<f4',", b"'<f', "))
    assert np.array_equal(load_tensor("x.npy"), np.load("x.npy"))


@pytest.mark.parametrize(
    ("file", "unread"),
    [
        (WRITTEN / "unusual.safetensors", {"C64"}),
        (WRITTEN / "checkpoint.pt", {"complex", "sparse"}),
        (WRITTEN / "weights.gguf", {"q8_k"}),
        ("labelled.npz", {"label"}),
    ],
)
def test_an_unknown_type_hides_no_other_tensor_and_never_passes(cli, file, unread):
    np.savez("labelled.npz", x=X, label="cat")
    listing = json.loads(cli("inspect --json", file).out)
    assert listing["tensors"] and {item["name"] for item in listing["unread"]} == unread
    report = json.loads(cli("compare --json", file, file, code=2).out)
    assert {t["name"] for t in report["tensors"] if t["status"] == "inconclusive"} == unread
    assert report["counts"]["passed"] == len(listing["tensors"])


BINARY = ["checkpoint.pt", "legacy.pth", "weights.gguf", "dense.tflite", "polygraphy-outputs.json"]
SAMPLES = {
    **{name: (WRITTEN / name).read_bytes() for name in BINARY},
    "model.onnx": onnx_model().SerializeToString(),
    "output_0.pb": numpy_helper.from_array(X, "y").SerializeToString(),
    "trtexec.json": TRTEXEC.encode(),
}


@pytest.mark.parametrize("name", SAMPLES)
@settings(max_examples=100)
@given(st.randoms(use_true_random=False))
def test_damage_gives_tensors_or_our_error(name, random):
    damaged = bytearray(SAMPLES[name])
    for _ in range(random.randint(1, 3)):
        place = random.randrange(min(len(damaged), 2000))
        damaged[place] = random.choice([0, 1, 127, 255, random.randrange(256)])
    Path(name).write_bytes(damaged[: random.choice([None, None, random.randrange(len(damaged))])])
    with suppress(TensoropError):
        file = open_file(name)
        for inner in file.names:
            with suppress(TensoropError):
                tensor = file.read(inner)
                assert tensor.real_values().shape == tensor.shape


def test_claims_of_great_size_are_refused_under_a_memory_cap():
    def pytorch(content):
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            archive.writestr("x/data.pkl", content)
            archive.writestr("x/data/0", X.tobytes())
        return file.getvalue()

    tensor = zipfile.ZipFile(WRITTEN / "tensor.pt").read("tensor/data.pkl")
    large = b"J" + struct.pack("<i", 1 << 20)
    enlarged = tensor.replace(b"K\2K\3\x86", large * 2 + b"\x86")
    doubled = []
    for _ in range(50):
        doubled = [doubled, doubled]
    gguf = b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + struct.pack("<Q", 1) + b"k"
    proto = onnx.TensorProto(dims=[1 << 20, 1 << 20], data_type=1, float_data=[1])
    files = {
        "beyond its storage": pytorch(enlarged),
        "beyond the limit of 2^28": pytorch(enlarged.replace(b"K\3K\1\x86", b"K\0K\0\x86")),
        "repeated too often": pytorch(pickle.dumps(doubled, 2)),
        "damaged PyTorch": pytorch(b"\x80\4\x8e" + struct.pack("<Q", 1 << 40)),
        "claims a list": gguf + struct.pack("<IIQ", 9, 8, 1 << 60),
        "damaged ONNX": proto.SerializeToString(),
        "needs 999,999,999,999": TRTEXEC.replace("1x2x3", "999999999999").encode(),
    }
    for number, content in enumerate(files.values()):
        Path(str(number)).write_bytes(content)
    result = subprocess.run(
        [sys.executable, "-m", "tensorop", "inspect", "."],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (500 << 20,) * 2),
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode == 2 and [words for words in files if words not in result.stdout] == []
