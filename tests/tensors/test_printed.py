"""Prints and hex images as programs write them, compared as users compare them."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from tensorop import TensoropError, compare
from tensorop.tensors.dtypes import INT8, INT16, INT32, UINT8
from tensorop.tensors.files import load_tensor

WRITTEN = Path(__file__).with_name("written")
X = np.float32([[0.5, -1.25, 2], [3, 0, -6]])
WORDS = [20, -8, 0, 127]
TABLES = ["csv", "named", "no-index", "named-index", "print", "named-print", "series"]
PRINTS = ["torch", "torch-parameter", "torch-grad", *(f"pandas-{kind}" for kind in TABLES)]

pytestmark = pytest.mark.filterwarnings("ignore::tensorop.tensors.errors.Note")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(text, name="y.txt"):
    Path(name).write_text(text)
    return name


@pytest.mark.parametrize("title", ["", "Output of layer 3, shape [2, 3]:\n\n"])
@pytest.mark.parametrize(
    "text",
    [
        *((WRITTEN / f"{name}.txt").read_text() for name in PRINTS),
        repr(X),
        str(X),
        f"y = {X}",
        f"y: {X.tolist()}",
        str([list(row) for row in X]),
        "a,b,c\r\n0.5,-1.25,2\r\n3,0,-6\r\n",
        "Layer 3,,\n,,\na,b,c\n0.5,-1.25,2\n,,\n3,0,-6\n,,\n",
        ",a,b,c,\r0,0.5,-1.25,2,\r1,3,0,-6,\r",
        "{{0.5, -1.25, 2}, {3, 0, -6}};",
        "0.5f, -1.25F, 2.f, 3e+0f, 0x0p+0f, -6.0f",
        "#pragma once\nfloat y[2][3] = {\n {.5f, -1.25f, 2},\n {3, 0, -6},\n};\nint n = 6;",
        "".join(f"y[{row}][{column}] = {x}f;\n" for (row, column), x in np.ndenumerate(X)),
        "".join(f"out[{n}]={x}\n" for n, x in enumerate(X.flat)),
        "".join(f"{n:3}: {x}\n" for n, x in enumerate(X.flat)),
        "".join(f"[{n}] {x}\n" for n, x in enumerate(X.flat)),
        "".join(f"[{n}]\t{x:+}\n" for n, x in enumerate(X.flat)),
        f"in[4] 16B\noutput[0] 2x3\n{X}",
        f"output[0] 6\n{X}",
        "out: 0.5, -1.25, 2, 3, 0, -6",
        "[0.5 -1.25 2]\n[3 0 -6]",
        "2x3xf32=[0.5 -1.25 2][3 0 -6]",
    ],
)
def test_prints_pass_when_right_and_fail_at_the_wrong_element(title, text):
    assert compare(written(title + text), X) and compare(X, "y.txt")
    (report,) = compare(written(title + text.replace("-6", "-7")), X).tensors
    assert [element.at for element in report.statistics.first] == [(1, 2)]


def test_c_integers_may_have_suffixes_or_be_twos_complement():
    assert compare(written("20u, 0xF8u, 0L, 127ULL"), np.uint8([20, 248, 0, 127]))
    assert compare(written("char y[] = {0x14, 0xf8, 0x00, 0x7f};"), np.int8(WORDS))
    for text, dtype in [("248", "i1"), ("0x100", "i1"), ("0x100", "u1"), ("3f", "f4")]:
        with pytest.raises(TensoropError, match=text):
            compare(written(text), np.zeros(1, dtype))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("got = [1 2 9]\nexpected = [1 2 3]", "line 1 may hold another"),
        ("got: 1 2 9\nexpected: 1 2 3", "line 1 may hold another"),
        ("[1 2 9]\ntensor([1, 2, 3])", "line 1 may hold another"),
        ("int want[] = {1, 2, 3};\ngot: 1 2 9", "line 2 may hold another"),
        ("int a[] = {1, 2, 9};\nint b[] = {1, 2, 3};", "line 2 begins a second array"),
        ("y[0] = 1\ny[2] = 2\ny[1] = 3", "line 2: the indices"),
        ("y[0] = 1\nz[1] = 2\ny[2] = 3", "line 2: the indices"),
        ("y[0] = 1\ny[1] = 2\ny[7] = 3", "line 3: the indices"),
        ("y[0] = x\ny[1] = 2\ny[2] = 3", "line 1: 'x'"),
        ("[1] 2 3", "line 1 begins with an index"),
        ("y:\n[0] 1 [1] 2 [2] 3", "line 2 begins with an index"),
    ],
)
def test_labels_hide_no_values_and_no_disorder(text, words):
    with pytest.raises(TensoropError, match=words):
        compare(written(text), np.int32([1, 2, 3]))


def test_any_number_may_follow_an_index():
    text = "[0] .5\n[1] NaN\n[2] -nan(ind)\n[3]-Inf\n"
    assert compare(written(text), np.float32([0.5, np.nan, np.nan, -np.inf]))


def test_indices_give_a_shape():
    lines = "".join(f"y[{row}, {column}] = 1\n" for row, column in np.ndindex(3, 2))
    assert compare(written(lines), np.ones((3, 2))) and not compare("y.txt", np.ones((2, 3)))


def test_a_print_that_names_its_type_needs_no_other_side():
    assert str(load_tensor(f"{WRITTEN}/torch-parameter.txt").spec) == "bfloat16 [2, 3]"
    assert str(load_tensor(f"{WRITTEN}/torch.txt").spec) == "float32 [2, 3]"
    assert compare(
        WRITTEN / "iree.txt", {"result0": X, "result1": np.int8([[1, -1, 2], [3, 0, -6]])}
    )
    assert compare(written("2xi8=-1 2"), np.uint8([255, 2]))


def test_pandas_leaves_the_cell_of_a_nan_empty():
    assert compare(WRITTEN / "pandas-nan.txt", np.where(X > 0.5, X, np.nan))


@pytest.mark.parametrize(
    "text",
    [
        (WRITTEN / "torch-elided.txt").read_text(),
        repr(np.zeros((50, 50))),
        str(np.zeros((50, 50))),
        "50x50xf32=[0 0 0...][...]",
    ],
)
def test_an_elided_print_is_refused_as_such(text):
    with pytest.raises(TensoropError, match="elided"):
        compare(written(text), np.zeros((50, 50)))


@pytest.mark.parametrize(
    "text",
    ["0,1\n2,3\n4,5", "0,1,2,3\n4,5", "0\n1,2,3,4,5", "[[0 1] [2 3] [4 5]]", "[[0] [1 2 3 4 5]]"],
)
def test_rows_must_fit_the_shape(cli, text):
    np.save("e.npy", np.arange(6).reshape(2, 3))
    assert "the shape is" in cli("compare e.npy", written(text), code=1).out
    cli("validate abs e.npy --actual y.txt", code=1)
    cli("compare y.txt e.npy --shape 2,3")


@pytest.mark.parametrize("width", [1, 4, 12, 24, 10, 8])
def test_rows_may_hold_whole_axes_or_wrap(width):
    lines = (" ".join(map(str, range(24)[n : n + width])) for n in range(0, 24, width))
    assert compare(written("\n".join(lines)), np.arange(24).reshape(2, 3, 4))


def test_long_rows_are_no_wrap_if_they_are_the_columns_or_have_brackets():
    x = np.arange(128).reshape(8, 16)
    np.savetxt("y.txt", x, "%d")
    assert compare("y.txt", x.reshape(4, 32)) and not compare("y.txt", x.reshape(1, 16, 8))
    assert not compare(written(str(x.tolist())), x.reshape(4, 32))


def test_values_that_are_all_needed_are_not_taken_for_labels():
    assert compare(written(" 0 1\n2 3 4"), np.arange(5))


@pytest.mark.parametrize("text", ["0\n1\n2\n3", "Result:\n0 1 2 3", "0 1 2\n0 1 2\n1 2 3"])
def test_extra_values_are_not_taken_for_labels(text):
    with pytest.raises(TensoropError, match="needs 3"):
        compare(written(text), np.int32([1, 2, 3]))


def test_a_first_value_beside_its_label_is_no_title():
    with pytest.raises(TensoropError, match="line 1 may be a title or hold values"):
        compare(written("out: 5\n1\n2\n3\n"), "y.txt")
    with pytest.warns(match="is taken for a title"):
        assert compare(written("n = 3\n1\n2\n3\n"), "y.txt")


def test_a_bad_first_cell_is_no_title():
    with pytest.raises(TensoropError, match="line 2: 'n/a' is not a number"):
        compare(written("a,b,c\nn/a,-1.25,2\n3,0,-6"), X)


@given(arrays(st.sampled_from(["f4", "f8", "i1", "?"]), array_shapes(min_dims=0, max_dims=4)))
def test_what_numpy_prints_in_full_is_read_back(x):
    with np.printoptions(threshold=10**6, floatmode="unique"):
        np.testing.assert_array_equal(load_tensor(written(repr(x))), x, strict=True)
        (report,) = compare(written(str(x)), x).tensors
        assert report.status == ("inconclusive" if np.isnan(x).all() else "passed")


PIECES = [*'[](){},;\n \t"=:x-.01f', "tensor(", "dtype=", "dtype: ", "int8", "2xf32=", "nan", "..."]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join), st.booleans())
def test_any_print_gives_a_report_or_our_error(text, typed):
    with suppress(TensoropError):
        assert compare(written(text), np.ones((2, 1)) if typed else "y.txt").tensors


@pytest.mark.parametrize(("form", "words"), [("%f", "6 decimals"), ("%.4g", "4 significant")])
@pytest.mark.parametrize("line", ["compare y.txt e.npy", "validate abs x.npy --actual y.txt"])
def test_too_few_digits_are_blamed_with_the_option_that_accepts_them(cli, line, form, words):
    x = np.random.default_rng(0).normal(size=(20, 30)).astype(np.float32)
    np.save("x.npy", x)
    np.save("e.npy", y := np.abs(x))
    np.savetxt("y.txt", y, form)
    (finding,) = json.loads(cli(f"{line} --json", code=1).out)["tensors"][0]["findings"]
    assert finding["kind"] == "digits" and words in finding["text"]
    cli(f"{line} {finding['option']}")
    y[3, 4] += 0.01
    np.savetxt("y.txt", y, form)
    assert "printing" not in cli(line, code=1).out
    cli(f"{line} {finding['option']}", code=1)


@pytest.mark.parametrize(
    ("reference", "dtype"),
    [
        *((f"signed{bits}.hex", INT32) for bits in (8, 12, 20, 24, 32)),
        *((f"signed{bits}.hex", INT8) for bits in (8, 12, 32)),
        ("signed12.hex", INT16),
        ("signed10.hex:hex10", INT16),
    ],
)
def test_signed_memories_of_any_width(reference, dtype):
    assert load_tensor(f"{WRITTEN}/{reference}", dtype, (4,)).data.tolist() == WORDS


@pytest.mark.parametrize(
    ("text", "suffix", "expected"),
    [
        ((WRITTEN / "last-word.hex").read_text(), "", np.int8([*WORDS, -128])),
        ("00000014 000000f8", "", np.int8([20, -8])),
        ("0x3fc00000, 0XC0000000", "", np.float32([1.5, -2])),
        ("00003fc0 0000c000", "", np.uint16([0x3FC0, 0xC000])),
        ("ff8", "", np.uint16([4088])),
        ("ff8", ":hex16", np.int16([4088])),
        ("ff8 1", "", np.int16([4088, 1])),
        ("ff8014", ":hex12", np.int16([20, -8])),
        ("014ff8", ":hex12-big", np.int16([20, -8])),
        ("7f", ":hex4", np.int8([-1, 7])),
        ("00 00 c0 3f", "", np.float32([1.5])),
    ],
)
def test_words_and_elements_of_other_widths(text, suffix, expected):
    assert compare(written(text, "y.hex") + suffix, expected)


@pytest.mark.parametrize(
    ("text", "suffix", "dtype"),
    [
        ("114 0f8", "", INT8),
        ("f14 0f8", "", INT8),
        ("ff8 014", "", UINT8),
        ("7f8 0", ":hex10", INT16),
    ],
)
def test_no_bit_of_a_word_is_dropped(text, suffix, dtype):
    with pytest.raises(TensoropError, match="word 0"):
        load_tensor(written(text, "y.hex") + suffix, dtype, (2,))


@given(st.integers(2, 32), st.integers(1, 5), st.booleans(), st.data())
def test_any_width_is_read_as_python_packs_it(bits, lanes, big, data):
    values = st.integers(-(1 << bits - 1), (1 << bits - 1) - 1)
    digits = -(-lanes * bits // 4)
    lanes = 4 * digits // bits
    words = data.draw(st.lists(st.lists(values, min_size=lanes, max_size=lanes), min_size=1))
    ordered = (word[::-1] if big else word for word in words)
    packed = (sum(x % 2**bits << n * bits for n, x in enumerate(word)) for word in ordered)
    written("\n".join(f"{word:0{digits}x}" for word in packed))
    tensor = load_tensor(f"y.txt:hex{bits}{'-big' if big else ''}", INT32)
    assert tensor.data.tolist() == np.ravel(words).tolist()


@pytest.mark.parametrize("options", ["", "--atol 1000", "--max-mismatch 100%", "--no-explain"])
@pytest.mark.parametrize(
    "line",
    ["compare y.hex e.npy", "compare e.npy y.hex", "validate min e.npy e.npy --actual y.hex"],
)
def test_an_x_is_a_mismatch_at_its_index_under_any_tolerance(cli, line, options):
    np.save("e.npy", np.int8(WORDS).reshape(2, 2))
    written((WRITTEN / "unwritten.hex").read_text(), "y.hex")
    report = json.loads(cli(f"{line} {options} --json", code=1).out)["tensors"][0]
    assert "x or z digits, the first at [1, 0]" in report["findings"][0]["text"]
    assert report["mismatches"] == 1 and report["first_mismatches"][0]["index"] == [1, 0]


def test_an_x_is_no_nan_and_no_operand(cli):
    assert not compare(written("xxxxxxxx", "y.hex"), np.float32([np.nan]))
    assert "x or z" in cli("run abs y.hex --input-dtype float32", code=2).err


@pytest.mark.parametrize(
    "text", [",a,b\n0.5,1,2\n1.5,3,4", "y: 0.5 1.5\n1 2\n3 4", "y: 5 6\n1 2\n3 4"]
)
def test_reals_are_dropped_as_labels_only_where_a_count_confirms_it(text):
    with pytest.raises(TensoropError, match="--input-shape"):
        compare(written(text), "y.txt")
    assert compare("y.txt", np.float32([[1, 2], [3, 4]]))
