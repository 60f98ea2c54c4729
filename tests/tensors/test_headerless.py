"""Raw, hex and text dumps."""

import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorop import Tensor, TensoropError
from tensorop.tensors.dtypes import ALL, BOOL, parse_dtype
from tensorop.tensors.files import load_tensor
from tensorop.tensors.formats import FORMATS
from tensorop.tensors.formats.contents import File, Hints


def tensor_of(content, kind, dtype, shape):
    return FORMATS[kind].open(File("", content)).read("", Hints(dtype, shape))


def read(text, kind, dtype="int8", shape=(4,)):
    content = np.frombuffer(text if isinstance(text, bytes) else text.encode(), np.uint8)
    return tensor_of(content, kind, parse_dtype(dtype), shape).values().tolist()


@pytest.mark.parametrize(
    "text",
    [
        "20 -8 0 127",
        "\ufeff20\r\n-8\r\n\r\n0\r\n127\r\n",
        "20\r-8\r0\r127",
        "20, -8,\n0, +127,\n",
        "20;-8\n0;127\n;\n",
        "# made by hand\n[[20, -8], [0, 127]]",
        "2.000e+01 -8.0 0 0x7f",
        '"20","-8"\n"0","127"',
    ],
)
def test_text_as_people_write_it(text):
    assert read(text, "text") == [20, -8, 0, 127]


def test_floats_as_printf_writes_them():
    values = read("0.100000001 0x1.8p+1 -inf -nan nan(ind) -0 1E-45", "text", "float32", None)
    expected = np.array([0.1, 3, -np.inf, np.nan, np.nan, -0.0, 1e-45], np.float32)
    np.testing.assert_array_equal(values, expected)
    assert np.signbit(values[5])


def test_64_bit_integers_stay_exact():
    assert read(f"{2**64 - 1} {2**53 + 1}.0", "text", "uint64", None) == [2**64 - 1, 2**53 + 1]


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("// 0x00000000\n14\nf8\n00\n7f\n", "hex"),
        ("\ufeff@0 14 F8 /* two\nmore */ @0002 0 7_f\r\n", "hex"),
        ("7f00f814", "hex"),
        ("14f8\n007f", "hex-big"),
        ("00f814\n00007f", "hex"),
    ],
)
def test_hex_images(text, kind):
    assert read(text, kind) == [20, -8, 0, 127]


@pytest.mark.parametrize(
    ("text", "kind", "words"),
    [
        ("// c\n14\nxx\n00\n7f", "hex", r"line 3: 'xx' \(word 1\) has x or z"),
        ("14 0x 00 7f", "hex", "has x or z"),
        ("14\n-8\n00\n7f", "hex", "line 2: '-8'"),
        ("14\nf8\n00\n", "hex", "ends at line 3 after 3 8-bit words"),
        ("14 f8 00 7f 00", "hex", "after 5 8-bit words"),
        ("14 fffffff8 0 7f", "hex", "'fffffff8' has 8 digits"),
        ("f814 7f", "hex", "'7f' has 2 digits"),
        ("814 07f", "hex", "after 2 12-bit words"),
        ("1\r2\r200\r4", "text", "line 3: '200'"),
        ("14 f8 @3 00 7f", "hex", "skips or repeats"),
        ("00f814\n01007f", "hex", "spare lanes"),
        ("14 f8 00 7f /* 01", "hex", "is not hex"),
        ("1\n2\n3\n", "text", "ends at line 3 after 3 values"),
        ("# 1\n# 2\n# 3\n# 4\n", "text", "apart from any comments"),
        ("00010100 11111000 00000000 01111111", "hex", "digits are binary"),
        ("1\n2\n200\n4", "text", "line 3: '200' is outside"),
        ("1 2 3.5 4", "text", "not a whole number"),
        ("14 f8 00 7f", "text", "FILE:hex"),
        ("1 2 3 4\n#DIV/0!", "text", "line 2: '#DIV/0!'"),
        ("1 2 3 1.#INF", "text", "'1.#INF' is not"),
        ("1,,2,3,4", "text", "missing between"),
        ("1,5 2,5", "text", "decimal mark"),
        ("1 2 3 4".encode("utf-16"), "text", "UTF-8"),
        (b"\1\2\3", "raw", "holds 3 bytes"),
    ],
)
def test_faults_are_errors_with_their_place(text, kind, words):
    with pytest.raises(TensoropError, match=words):
        read(text, kind)


@pytest.mark.parametrize(("kind", "value"), [("text", 12), ("hex", 0x12)])
def test_a_long_dump_takes_memory_in_proportion(kind, value):
    content = np.frombuffer(b"12\n" * 200_000, np.uint8)
    tracemalloc.start()
    tensor = tensor_of(content, kind, parse_dtype("int8"), (200_000,))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (tensor.data == value).all() and peak < 10 * content.size


def test_name_or_content_chooses_the_format(tmp_path):
    like = Tensor(np.zeros(2, np.int8), parse_dtype("int8")).spec
    for name, content, suffix, expected in [
        ("a.txt", b"10 20", "", [10, 20]),
        ("a.txt", b"10 20", ":hex", [16, 32]),
        ("a.txt", b"// 0x00000000\n10\n20\n", "", [16, 32]),
        ("a.MEM", b"10 20", "", [16, 32]),
        ("a.bin", b"12", "", [49, 50]),
        ("a", b"\1\2", "", [1, 2]),
    ]:
        (tmp_path / name).write_bytes(content)
        assert load_tensor(f"{tmp_path / name}{suffix}", like=like).data.tolist() == expected
    with pytest.raises(TensoropError, match="--input-dtype"):
        load_tensor(str(tmp_path / "a.bin"))


@settings(max_examples=150)
@given(
    st.sampled_from(ALL), st.sampled_from([None, 64, 192]), st.booleans(), st.binary(max_size=80)
)
def test_hex_round_trip(dtype, word_bits, big, content):
    data = np.frombuffer(content, dtype.storage, len(content) // dtype.size)
    data = data.view("u1") > 127 if dtype is BOOL else data
    image = b"".join(FORMATS["hex-big" if big else "hex"].write(Tensor(data, dtype), word_bits))
    back = tensor_of(np.frombuffer(image, "u1"), "hex-big" if big else "hex", dtype, data.shape)
    assert back.data.tobytes() == data.tobytes()


@settings(max_examples=500)
@given(
    st.text("019afxpe.-+_,;@/*# \n\r٣", max_size=12),
    st.sampled_from(["text", "hex"]),
    st.sampled_from(["int8", "float16", "bool", "uint64"]),
)
def test_any_text_gives_a_tensor_or_our_error(text, kind, dtype):
    with suppress(TensoropError):
        assert len(read(text, kind, dtype, (2,))) == 2
