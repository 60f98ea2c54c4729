"""Low-bit types and block scales, against ml_dtypes, onnx and gguf."""

import json
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from safetensors.numpy import save_file

from tensorop import TensoropError, compare, run
from tensorop.tensors import dtypes as t
from tensorop.tensors.files import load_tensor, open_file
from tensorop.tensors.packing import pack
from tensorop.tensors.tensor import Tensor, as_tensor

HERE = Path(__file__).parent
FLOATS = [dtype for dtype in t.LOW_BIT if dtype.is_float]
RNG = np.random.default_rng(0)
pytestmark = pytest.mark.usefixtures("cli")  # for its folder


def every(dtype):
    return np.arange(2**dtype.width, dtype=np.uint8).view(getattr(ml_dtypes, dtype.name))


def write_gguf(path, blocks, kind):
    writer = gguf.GGUFWriter(path, "test")
    writer.add_tensor("w", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats_decode_and_round_as_in_ml_dtypes(dtype):
    values = every(dtype).astype(np.float32)
    np.testing.assert_array_equal(as_tensor(every(dtype)).values(), values)
    steps = np.unique(values[np.isfinite(values)])
    ties = steps[1:] / 2 + steps[:-1] / 2
    x = np.concatenate([steps, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    if dtype is t.FLOAT8_E8M0:
        x = x[x >= 2.0**-126]  # ml_dtypes rounds float32's subnormals up
    x = np.append(x, np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38]))
    ours = run("cast", x, to=dtype, policy="wrap")
    assert ours.data.tolist() == x.astype(every(dtype).dtype).view(np.uint8).tolist()


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(d, marks=() if d is t.FLOAT4 else pytest.mark.nightly, id=d.name)
        for d in t.LOW_BIT
    ],
)
def test_backends_cast_as_the_reference_does(fast_backend, dtype):
    x = (np.arange(0, 2**16, 8, dtype=np.uint32) << 16).view(np.float32)
    wanted = [(every(dtype), {"to": "float32"}), (x, {"to": dtype})]
    if dtype is not t.FLOAT4:
        wanted += [(v, {"to": dtype, "policy": "wrap"}) for v in (x, np.int32(range(-300, 300)))]
        wanted += [(x, {"to": dtype, "rounding": way}) for way in ("floor", "half_away")]
    for source, params in wanted:
        actual, expected = (
            run("cast", source, backend=name, **params) for name in (fast_backend, "reference")
        )
        np.testing.assert_array_equal(actual.values(), expected.values())


@pytest.mark.parametrize("count", [5, 8])
@pytest.mark.parametrize("dtype", t.LOW_BIT, ids=str)
def test_files_hold_the_bytes_that_onnx_packs(cli, dtype, count):
    x = np.asarray(run("random", shape=[count], dtype=dtype))
    proto = onnx.numpy_helper.from_array(x)
    Path("x.pb").write_bytes(proto.SerializeToString())
    cli(f"run cast x.pb --to {dtype} -o y.safetensors")
    cli("export y.safetensors --format raw -o .")
    cli("export y.safetensors --format hex --word-bits 16 -o .")
    assert Path("y.bin").read_bytes() == proto.raw_data
    assert Path("y.safetensors").read_bytes().endswith(proto.raw_data)
    for file in ("x.pb", "y.safetensors", "y.bin", "y.hex"):
        assert np.asarray(load_tensor(file, like=as_tensor(x).spec)).tobytes() == x.tobytes()


def test_packed_bytes_are_read_only_with_their_shape():
    np.save("q.npy", np.uint8([0xE1, 0x03]))
    assert load_tensor("q.npy", t.INT4, (3,)).values().tolist() == [1, -2, 3]
    with pytest.raises(TensoropError, match="if they are packed"):
        load_tensor("q.npy", t.INT4)


@pytest.mark.parametrize(("axis", "block"), [(0, 2), (1, 4), (1, 3)])
@pytest.mark.parametrize("dtype", [t.INT4, t.UINT4, t.INT8, t.FLOAT4, t.FLOAT8_E4M3FNUZ], ids=str)
def test_blocks_agree_with_onnx(dtype, axis, block):
    x, counts = np.float32(RNG.normal(0, 3, (5, 9))), [5, 9]
    counts[axis] = -(-counts[axis] // block)
    scale = np.float32(RNG.uniform(0.3, 1, counts))
    zero = np.asarray(run("cast", RNG.integers(0, 1 if dtype.is_float else 4, counts), to=dtype))

    def by_onnx(op, x):
        node = onnx.helper.make_node(op, ["x", "s", "z"], ["y"], axis=axis, block_size=block)
        return ReferenceEvaluator(node).run(None, {"x": x, "s": scale, "z": zero})[0]

    codes = np.asarray(run("quantize", x, scale, zero, to=dtype, block=block))
    np.testing.assert_array_equal(np.float32(codes), np.float32(by_onnx("QuantizeLinear", x)))
    real = run("dequantize", codes, scale, zero, block=block)
    np.testing.assert_array_equal(real, by_onnx("DequantizeLinear", codes))


@pytest.mark.parametrize(
    "kind", [k for k in gguf.quants._type_traits if k.name != "BF16"], ids=lambda k: k.name
)
@np.errstate(all="ignore")
def test_gguf_blocks_decode_as_in_the_gguf_package(kind):
    size = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = RNG.integers(0, 256, (6, 4 * size), np.uint8)
    if kind.name == "NVFP4":
        blocks.reshape(-1, size)[:, :4] &= 0x7F  # its scales have no sign
    write_gguf("m.gguf", blocks, kind)
    tensor, expected = load_tensor("m.gguf:w"), gguf.dequantize(blocks, kind)
    actual = run("dequantize", tensor).data if tensor.quant else tensor.data
    known = np.isfinite(expected) & ~np.isnan(actual)  # ggml takes e8m0's NaN for 2^128
    assert known.mean() > 0.7 and (tensor.quant or kind.name == "IQ1_M")
    np.testing.assert_array_equal(actual[known], expected[known])


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q8_0", "MXFP4"])
def test_a_quantized_weight_compares_with_its_original(cli, name):
    kind, original = gguf.GGMLQuantizationType[name], np.float32(RNG.normal(size=(64, 256)))
    write_gguf("m.gguf", gguf.quantize(original, kind), kind)
    np.save("w.npy", original)
    assert "real value" in cli("compare m.gguf:w w.npy").out
    cli("compare m.gguf m.gguf")
    cli("compare m.gguf w.npy --rel-l2 0.2")
    cli("compare m.gguf w.npy --rel-l2 0.001", code=1)
    cli("inspect m.gguf")
    cli("export m.gguf --format npy -o out", code=2 if name == "MXFP4" else 0)
    for wrong in (original * 1.3, original[:, ::-1], original.T, original[1:]):
        assert not compare("m.gguf:w", wrong).passed


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
@pytest.mark.parametrize(("mean", "deviation"), [(1, 0.2), (0, 1e-5)], ids=["offset", "subnormal"])
def test_scales_and_minima_are_rounded_after_use(name, mean, deviation):
    kind = gguf.GGMLQuantizationType[name]
    original = np.float32(RNG.normal(mean, deviation, (64, 256)))
    original[0, 15::16] = mean  # to be spoilt: a subnormal scale's rounding moves large codes far
    blocks = gguf.quantize(original, kind)
    write_gguf("m.gguf", blocks, kind)
    assert compare("m.gguf:w", original).passed
    blocks[0, -1] ^= 4  # one code, by four steps
    write_gguf("wrong.gguf", blocks, kind)
    assert "1 of 16,384" in str(compare("wrong.gguf:w", original))


def words(nibbles, order=range(8)):
    """Eight nibbles of the last axis in each int32."""
    groups = np.uint32(nibbles).reshape(len(nibbles), -1, 8)
    return sum(groups[..., index] << 4 * place for place, index in enumerate(order)).view(np.int32)


@pytest.mark.parametrize("layout", ["gptq", "gptq_v2", "reordered", "awq"])
def test_gptq_and_awq_weights_take_their_originals_name(layout):
    codes, zeros = RNG.integers(0, 16, (64, 16)), RNG.integers(1, 16, (4, 16))
    scales, groups = np.float16(RNG.uniform(0.01, 0.1, (4, 16))), np.int32(range(64)) // 16
    groups = RNG.permutation(groups) if layout == "reordered" else groups
    parts = {"qweight": words(codes.T).T.copy(), "qzeros": words(zeros - 1), "g_idx": groups}
    if layout == "gptq_v2":
        Path("config.json").write_text(json.dumps({"checkpoint_format": layout}))
        parts["qzeros"] = words(zeros)
    if layout == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        parts = {"qweight": words(codes, order), "qzeros": words(zeros, order)}
    save_file({f"up.{n}": x for n, x in (parts | {"scales": scales}).items()}, "m.safetensors")
    assert open_file("m.safetensors").names == ["up.weight"]
    expected = ((codes - zeros[groups]) * scales[groups]).T
    np.testing.assert_array_equal(run("dequantize", "m.safetensors:up.weight"), expected)
    np.testing.assert_array_equal(load_tensor("m.safetensors:up.qweight"), parts["qweight"])


@pytest.mark.parametrize("layout", ["float8", "nvfp4", "reciprocal", "gpt-oss"])
def test_float_checkpoints_compare_with_their_originals(layout):
    original = np.float32(RNG.normal(size=(192, 320)))
    whole = np.abs(original).max() / 2688
    params = {
        "float8": {"to": "e4m3", "block": (128, 128)},
        "gpt-oss": {"to": "fp4", "scale_rule": "floor"},
    }.get(layout, {"to": "fp4", "scale_rule": "nvfp4", "block": 16, "tensor_scale": whole})
    codes, scale = run("block_quantize", original, **params).values()
    packed = pack(codes.data, t.FLOAT4).reshape(192, -1)
    parts = {
        "float8": {"weight": codes, "weight_scale_inv": scale},
        "nvfp4": {"weight": packed, "weight_scale": scale, "weight_scale_2": whole},
        "reciprocal": {
            "weight_packed": packed,
            "weight_scale": scale,
            "weight_global_scale": 1 / whole,
        },
        "gpt-oss": {"weight.blocks": packed.reshape(192, -1, 16), "weight.scales": scale.data},
    }[layout]
    save_file({f"up.{name}": np.asarray(x) for name, x in parts.items()}, "m.safetensors")
    assert compare("m.safetensors", {"up.weight": original}).passed
    assert not compare("m.safetensors", {"up.weight": original * 1.3}).passed
    weights, x = load_tensor("m.safetensors"), np.eye(320, dtype=np.float32)
    np.testing.assert_allclose(
        run("fully_connected", x, weights).data.T, weights.real_values(), 2e-7
    )
    box = (slice(100, 150), slice(40, 300))
    np.testing.assert_array_equal(weights[box].real_values(), weights.real_values()[box])


def test_a_checkpoints_scales_are_compared_too_and_quant_replaces_them():
    codes = RNG.integers(-3, 4, (4, 8), np.int8)
    for name, scale in (("a", 1), ("b", 1.01)):
        parts = {"up.weight": codes, "up.weight_scale": np.full((4, 1), scale, np.float32)}
        save_file(parts, f"{name}.safetensors")
    assert not compare("a.safetensors", "b.safetensors").passed
    halved = run("dequantize", "b.safetensors", quant={"x": {"scale": 0.5}})
    np.testing.assert_array_equal(halved, codes / 2)
    assert not compare(every(t.FLOAT8_E8M0)[1:9], every(t.FLOAT8_E8M0)[2:10]).passed


def test_scales_that_do_not_fit_are_refused():
    codes = Tensor(np.zeros((6, 6), np.int8), t.INT4)
    for shape, message in (((6,), "need its rank"), ((6, 4), "give block")):
        with pytest.raises(TensoropError, match=message):
            run("dequantize", codes, np.ones(shape, np.float32))
    write_gguf("m.gguf", np.zeros((2, 18), np.uint8), gguf.GGMLQuantizationType.Q4_0)
    with pytest.raises(TensoropError, match="dequantize it first"):
        run("cast", "m.gguf:w", to="float32")


def test_only_goldens_that_need_it_are_format_2(cli):
    cli("golden -o new", HERE / "format2/pinned.toml")
    for pinned in sorted(HERE.glob("format2/*.safetensors")):
        assert open_file(pinned).metadata["format"] == 2
        assert Path("new", pinned.name).read_bytes() == pinned.read_bytes()
    assert open_file("new/pinned-bytes.safetensors").metadata["format"] == 1
    assert "7 passed" in cli("validate cases --backend reference", HERE / "format2").out
    cli("export new --format c --bundle -o c")
