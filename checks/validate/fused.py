"""The engine for large jobs: an operator's own kernel in float64, and its bound, on all cores.

It only ever clears elements. What it cannot clear is judged as the plain engine judges it.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import numpy as np

from ...backends import execute, open_backend, usable_cpus
from ...backends.cpu import NumbaBackend
from ...backends.cpu.runtime.program import Program
from ...backends.memory import allocate
from ...ops import Job
from ...ops.declaration import Inputs
from ...ops.kernel.expr import Expr, load, rewrite, scalar
from ...ops.kernel.launches import Convolve, Factor, Fold, Launch, Map, Pool, Reduce
from ...ops.kernel.numerics import convert, greater, widen
from ...ops.kernel.quantized import real
from ...ops.kernel.views import View, argument
from ...tensors.dtypes import FLOAT32, FLOAT64, Array
from ...tensors.tensor import Shape, Spec, Tensor
from .engines import Usage, in_float64
from .estimates import Estimate, Formula, usage
from .transcendentals import FUNCTIONS

_ROUGH_SHARE = 8  # a rough engine squares one product in so many,
_ROUGH_LEAST = 128  # and at least so many of them
_PLANS = 256

_programs: dict[Hashable, Program] = {}


@dataclass(frozen=True)
class Fused:
    is_rough: bool

    def limits(self, job: Job) -> tuple[int, int]:
        return 1 << 21, 1 << 23

    def output(self, job: Job, inputs: Inputs) -> Tensor:
        return execute(job, inputs, open_backend("numba"))

    def values(self, job: Job, inputs: Inputs) -> Array:
        return _computed(_in_float64(job, squared=False, rough=False), job, inputs)

    def squares(self, job: Job, inputs: Inputs) -> Array:
        return _computed(_in_float64(job, squared=True, rough=self.is_rough), job, inputs)

    def usage(self, formula: Formula, actual: Tensor, key: Hashable) -> Usage:
        shape = actual.shape
        shares = allocate(Spec(FLOAT32, shape))
        worst, error = (np.empty((1,) * len(shape), np.float32) for _ in range(2))

        def launches(estimate: Estimate, views: Sequence[View]) -> list[Launch]:
            output, share_view, worst_view, error_view = views
            share, distance = usage(_wide(load(output)), estimate, actual.dtype)
            return [
                Map(share_view, share.to(FLOAT32)),
                _largest(worst_view, shape, load(share_view)),
                _largest(error_view, shape, distance.to(FLOAT32)),
            ]

        outputs = [Tensor(x, FLOAT32) for x in (shares, worst, error)]
        _run(("usage", key), formula, [actual, *outputs], launches)
        return Usage(shares, worst.item(), error.item())

    def expected(self, formula: Formula, out: Spec, key: Hashable) -> Array:
        result = Tensor(allocate(out), out.dtype)

        def launches(estimate: Estimate, views: Sequence[View]) -> list[Launch]:
            return [Map(views[0], convert(estimate.centre, out.dtype))]

        _run(("expected", key), formula, [result], launches)
        return result.data


def _largest(out: View, shape: Shape, term: Expr) -> Reduce:
    axes = tuple(range(len(shape)))
    return Reduce(out, shape, axes, [Fold(greater, 0, lambda: term)], lambda total: total)


def _wide(element: Expr) -> Expr:
    return widen(element).to(FLOAT64)


def _plan(launches: Sequence[Launch]) -> Program:
    return NumbaBackend(usable_cpus()).plan(launches)


def _run(
    key: Hashable,
    formula: Formula,
    others: Sequence[Tensor],
    launches: Callable[[Estimate, Sequence[View]], list[Launch]],
) -> None:
    """Run `launches(the formula's estimate, views of the others)`, which are planned once."""
    arrays = {
        name: x if isinstance(x, Tensor) else Tensor(np.asarray(x), FLOAT64)
        for name, x in formula.operands.items()
        if not isinstance(x, float | int)
    }
    tensors = [*arrays.values(), *others]
    if (program := _programs.get(key)) is None:
        views = [argument(slot, x.spec) for slot, x in enumerate(tensors)]
        loads = {name: _wide(load(view)) for name, view in zip(arrays, views, strict=False)}
        scalars = {n: scalar(x, FLOAT64) for n, x in formula.operands.items() if n not in arrays}
        estimate = formula.function(**loads, **scalars)
        vectorized = _rewriter(lambda node: None)
        if len(_programs) >= _PLANS:
            _programs.clear()
        program = _programs[key] = _plan(
            [_rewritten(launch, vectorized) for launch in launches(estimate, views[len(arrays) :])]
        )
    program.run([x.dense() for x in tensors])


def _computed(program: Program, job: Job, inputs: Inputs) -> Array:
    out = allocate(Spec(FLOAT64, job.out.shape))
    program.run([*(x.dense() for x in inputs), out])
    return out


@lru_cache(_PLANS)
def _in_float64(job: Job, squared: bool, rough: bool) -> Program:
    """The float64 job's kernel, made to read the operands as they are stored."""
    arguments = [argument(slot, spec) for slot, spec in enumerate(job.inputs)]

    def stored(view: View) -> View:
        assert view.buffer.slot is not None
        source = arguments[view.buffer.slot]
        return view._replace(buffer=source.buffer, dtype=source.dtype, quant=source.quant)

    def value(element: Expr, view: View) -> Expr:
        if view.quant and not job.op.elementwise:  # as `engines.real_values`
            zero_point, scale = view.quant.zero_point[0], view.quant.scale[0]
            return (element.to(FLOAT64) - scalar(zero_point, FLOAT64)) * scalar(scale, FLOAT64)
        wide = real(element, view).to(FLOAT64)
        return wide * wide if squared else wide

    def read(node: Expr) -> Expr | None:
        if node.op not in ("load", "take") or node.payload.buffer.slot not in range(len(arguments)):
            return None
        view = stored(node.payload)
        wide = value(Expr(node.op, view.dtype, node.args, view), view)
        return wide if node.dtype is FLOAT64 else wide.bitcast(node.dtype)  # a copy moves bits

    def factor(side: Factor, channels: int) -> Factor:
        view = stored(side.view).slice(-3, 0, channels)
        return Factor(view, element=lambda element: value(element, view))

    launches = []
    change = _rewriter(read)
    for launch in in_float64(job).launches():
        if isinstance(launch, Convolve):
            channels, taps = launch.weights.view.shape[-3], math.prod(launch.window.kernel)
            if rough:
                channels = min(channels, max(channels // _ROUGH_SHARE, -(-_ROUGH_LEAST // taps)))
            x, weights = factor(launch.x, channels), factor(launch.weights, channels)
            launch = launch._replace(x=x, weights=weights)
        elif isinstance(launch, Pool):
            view = stored(launch.x)
            launch = launch._replace(x=view, element=partial(value, view=view))
        launches.append(_rewritten(launch, change))
    return _plan(launches)


def _rewriter(replacement: Callable[[Expr], Expr | None]) -> Callable[[Expr], Expr]:
    """Rewrites expressions by `replacement`, and with transcendentals that vectorize."""

    @cache
    def replaced(node: Expr) -> Expr | None:
        if node.op in FUNCTIONS:
            return FUNCTIONS[node.op](rewrite(node.args[0], replaced))
        return replacement(node)

    return lambda expression: rewrite(expression, replaced)


def _rewritten(launch: Launch, change: Callable[[Expr], Expr]) -> Launch:
    def changed(function: Callable[..., Expr]) -> Callable[..., Expr]:
        return lambda *totals: change(function(*totals))

    if isinstance(launch, Map):
        return Map(launch.out, change(launch.value))
    if isinstance(launch, Reduce):
        launch = launch._replace(folds=[f._replace(term=changed(f.term)) for f in launch.folds])
    return launch._replace(finish=changed(launch.finish))
