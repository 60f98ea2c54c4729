"""The verdict does not depend on the engine, or on how a job is cut into pieces."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from jobs import Kind, jobs

from tensorop import Tensor
from tensorop.backends import execute, open_backend
from tensorop.checks.validate import expectation
from tensorop.checks.validate.engines import PLAIN, Plain
from tensorop.checks.validate.expectation import Expectation
from tensorop.checks.validate.fused import Fused
from tensorop.checks.validate.transcendentals import FUNCTIONS
from tensorop.checks.validate.verdict import judge
from tensorop.ops import OPERATORS
from tensorop.ops.kernel.expr import load
from tensorop.ops.kernel.launches import Map
from tensorop.ops.kernel.views import argument
from tensorop.ops.pieces import piece_around, pieces
from tensorop.tensors import dtypes as t
from tensorop.tensors.rounding import encode, ulp
from tensorop.tensors.tensor import Spec

CUT = [name for name, op in OPERATORS.items() if op.roles.alignment] + ["add", "prelu"]


@pytest.mark.parametrize("name", CUT)
def test_pieces_make_up_the_whole(name):
    op, reference = OPERATORS[name], open_backend("reference")
    kinds = [Kind(t.FLOAT32)] + [Kind(t.INT8, "affine")] * (op.quantized and t.INT8 in op.types)
    for kind in kinds:

        @settings(max_examples=15)
        @given(jobs(name, kind))
        def check(drawn):
            job, inputs = drawn
            whole = execute(job, inputs, reference).data
            limits = max(job.out.size // 7, 1), max(job.inputs[0].size // 3, 1)
            seen = np.zeros(whole.shape, int)
            for piece in pieces(job, *limits):
                part = execute(piece.job, piece.inputs(inputs), reference).data
                np.testing.assert_allclose(part, whole[piece.box], rtol=2e-7, atol=1e-12)
                seen[piece.box] += 1
                last = [cut.stop - 1 for cut in piece.box]
                assert piece_around(job, last, *limits).box == piece.box
            assert (seen == 1).all()

        check()


def test_an_image_is_cut_into_bands_of_rows():
    specs = [Spec(t.FLOAT32, (1, 2, 101, 9)), Spec(t.FLOAT32, (3, 2, 3, 3))]
    job = OPERATORS["conv2d"].bind(specs, {"pad": (2, 1, 3, 0), "stride": 2, "dilation": (2, 1)})
    inputs = [Tensor(np.random.default_rng(0).random(x.shape, np.float32), x.dtype) for x in specs]
    whole, bands = PLAIN.output(job, inputs).data, pieces(job, 1 << 20, 500)
    assert len(bands) == 4
    for band in bands:
        assert np.array_equal(PLAIN.output(band.job, band.inputs(inputs)).data, whole[band.box])


EXACT = {"erf": np.vectorize(math.erf)}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_fused_functions_are_close(name):
    sizes = np.concatenate([np.geomspace(1e-45, 3e38, 20_000), np.linspace(0, 104, 20_001)[1:]])
    x = sizes if name.startswith("log") else np.concatenate([-sizes, sizes[sizes < 90]])
    actual = np.empty_like(x)
    source, out = (argument(slot, Spec(t.FLOAT64, x.shape)) for slot in (0, 1))
    open_backend("numba").run_launches([Map(out, FUNCTIONS[name](load(source)))], [x, actual])
    expected = (EXACT.get(name) or getattr(np, name))(x)
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-100)


def at_the_edge(job, inputs, rng):
    """Outputs of which one element is the last value within its bound, or the first beyond."""
    bound, dtype = Expectation(job, inputs).bound, job.out.dtype
    estimate = bound.formula(job, inputs, PLAIN).evaluate()
    centre, radius = (np.broadcast_to(x, job.out.shape) for x in (estimate.centre, estimate.radius))
    yield encode(centre, dtype)
    for _ in range(3):
        at, sign = tuple(rng.integers(job.out.shape)), rng.choice([-1, 1])
        step = ulp(centre[at], dtype) if dtype.is_float else 1
        for steps in (0, 0.51, 1.01):
            values = centre.copy()
            values[at] += sign * (radius[at] + steps * step)
            yield encode(values, dtype)
    values[at] += sign * 100 * radius[at]  # beyond what a closer look allows, too
    yield encode(values, dtype)


def pairs():
    quick = {"matmul-float32", "layer_norm-float16", "gelu-float32", "softmax-int8-affine"}
    quick |= {"log-int8-affine", "rope-float16"}  # the log of zero, and a part that is copied
    for name, op in OPERATORS.items():
        kinds = [] if op.accuracy.is_exact else [Kind(t.FLOAT32), Kind(t.FLOAT16), Kind(t.BFLOAT16)]
        kinds += [] if op.quantized_accuracy.is_exact else [Kind(t.INT8, "affine")]
        for kind in kinds if op.kernel else ():
            label = f"{name}-{kind}"
            yield pytest.param(
                name, kind, id=label, marks=() if label in quick else pytest.mark.nightly
            )


@pytest.mark.parametrize(("name", "kind"), list(pairs()))
def test_the_fused_engine_agrees_with_the_plain_one_at_the_edge_of_the_bound(name, kind):
    seen = set()
    params = {"mode": "linear"} if name == "resize" else {}

    @settings(max_examples=4)
    @given(jobs(name, kind, **params).filter(lambda drawn: 20 < drawn[0].out.size < 4000))
    def check(drawn):
        job, inputs = drawn
        with np.errstate(all="ignore"):
            outputs = list(at_the_edge(job, inputs, np.random.default_rng(job.out.size)))
        for data in outputs:
            actual = Tensor(data, job.out.dtype)
            plain = judge(Expectation(job, inputs), actual).report
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(expectation, "LARGE_TENSOR", 0)
                for engine in (Plain, Fused):
                    patch.setattr(
                        engine, "limits", lambda self, job: (job.out.size // 2 + 1, 1 << 20)
                    )
                fused = judge(Expectation(job, inputs), actual).report
            assert (fused.status, fused.variant) == (plain.status, plain.variant)
            assert fused.mismatches == plain.mismatches
            seen.add(plain.status)

    check()
    assert {"passed", "failed"} <= seen


def test_large_exact_outputs_are_cleared_in_pieces_and_fail_as_a_whole(monkeypatch):
    monkeypatch.setattr(expectation, "LARGE_TENSOR", 0)
    monkeypatch.setattr(Fused, "limits", lambda self, job: (100, 100))
    x = Tensor(np.arange(1000, dtype=np.float32), t.FLOAT32)
    case = Expectation(OPERATORS["add"].bind([x.spec] * 2, {}), [x, x])
    actual = Tensor(x.data * 2, t.FLOAT32)
    assert judge(case, actual).report.passed
    actual.data[[5, 999]] = 0
    assert judge(case, actual).report.mismatches == 2


def test_our_own_backends_are_judged_by_the_reference_alone():
    x = Tensor(np.zeros(expectation.LARGE_TENSOR, np.float32), t.FLOAT32)
    case = Expectation(OPERATORS["exp"].bind([x.spec], {}), [x])
    assert case.engines(own=True) == (PLAIN,) and case.engines(own=False)[0] is not PLAIN
