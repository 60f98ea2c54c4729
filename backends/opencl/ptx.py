"""NVIDIA's matrix instructions, which OpenCL C reaches through inline PTX."""

import re

from ...tensors.dtypes import BFLOAT16, FLOAT16, INT8, UINT8, DType
from ...tensors.errors import Unsupported

TYPES = {FLOAT16: "f16", BFLOAT16: "bf16", INT8: "s8", UINT8: "u8"}

# Hopper's own instructions need the target sm_90a, which the OpenCL compiler cannot be given. So
# they pass through it as comments, and the PTX that it returns is built again with them restored.
HOPPER_ONLY = "//sm_90a "


def for_hopper(ptx: bytes) -> bytes:
    if HOPPER_ONLY.encode() not in ptx:
        raise Unsupported("this NVIDIA driver does not return its programs as PTX text")
    return re.sub(rb"\.target sm_90\b", b".target sm_90a", ptx.replace(HOPPER_ONLY.encode(), b""))


def _spelled(rows: DType, columns: DType) -> tuple[str, str, str, str]:
    """The terms in two chunks, the factors' types, the sums' type, and its registers."""
    terms, total, register = ("k16", "f32", "f") if rows.is_float else ("k32", "s32", "r")
    return terms, f"{TYPES[rows]}.{TYPES[columns]}", total, f'"+{register}"'


def mma_macros(rows: DType, columns: DType) -> dict[str, str]:
    terms, factors, total, register = _spelled(rows, columns)
    return {"MMA": f'"m16n8{terms}.row.col.{total}.{factors}.{total}"', "REGISTER": register}


def wgmma_macros(rows: DType, columns: DType, width: int) -> dict[str, str]:
    """The instruction for `width` columns, and a work-item's totals in the order that it takes."""
    terms, factors, total, register = _spelled(rows, columns)
    totals = [f"totals[{n // 2 % 2}][{n // 4 * 2 + n % 2}]" for n in range(width // 2)]
    *sums, a, b = (f"%{number}" for number in range(len(totals) + 2))
    # Add to the sums, and neither negate nor transpose a factor.
    options = "1, 1, 1, 0, 0" if rows.is_float else "1"
    operands = f"{{{', '.join(sums)}}}, {a}, {b}, {options}"
    return {
        "WGMMA": f'"m64n{width}{terms}.{total}.{factors} {operands};"',
        "TOTALS": ", ".join(f"{register}({each})" for each in totals),
        "HOPPER_ONLY": f'"{HOPPER_ONLY}"',
    }
