"""Profiles: the integer arithmetic of the runtimes that people ship."""

from typing import Annotated, Literal

from ..parameters import Params
from .scheme import Layer, Scheme

ProfileName = Annotated[
    Literal[
        "acl",
        "tflite-micro",
        "cmsis-nn",
        "litert-reference",
        "litert-optimized",
        "xnnpack",
        "onnxruntime",
        "tosa",
    ]
    | None,
    "Quantized only: compute as this runtime does, bit for bit (default acl).",
]


def settle_profile(
    op: str, layer: Layer, given: frozenset[str], is_exact: bool
) -> tuple[Params, Scheme | None]:
    """A job's final parameters and its scheme. Where a profile decides nothing, it is dropped.

    `given` names the parameters that the user set. `is_exact` is the operator's own accuracy.
    """
    from .table import PROFILES, find_scheme  # most jobs name no profile, and start sooner

    params, out = layer.params, layer.out
    unaffected = params | {"profile": None}, None
    # rescale computes on codes that have no scale, and table is the same everywhere.
    if params.profile == "acl" or op == "table" or not (out.quant or op == "rescale"):
        return unaffected
    rounds = any(params.get(name) for name in ("rounding", "activation", "clamp"))
    if is_exact and not rounds and all(x.quant in (None, out.quant) for x in layer.inputs):
        return unaffected  # it only moves codes
    if "rounding" in given:  # which takes the place of any scheme with arithmetic of its own
        schemes = PROFILES[params.profile].cells.get(op, ())
        taking = next((scheme for scheme in schemes if not scheme.unmet(layer)), None)
        if not taking or taking.build:
            return unaffected
    scheme = find_scheme(params.profile, op, layer)
    if scheme.build and "rounding" in params:
        return params | {"rounding": None}, scheme
    return params | {n: scheme.defaults[n] for n in scheme.defaults if n not in given}, scheme
