"""tensorop bench."""

from typing import Annotated, Any

from typer import Option

from ..backends import BACKENDS, choose
from ..backends.timing import operations, time_job, traffic
from ..checks.wording import safe, table
from ..ops import Job
from ..ops.declaration import OUT
from ..tensors.errors import TensoropError, Unsupported
from ..tensors.tensor import Tensor
from . import options
from .operators import by_output, operator_group
from .terminal import print_json, say

_LONGEST = 3600


def _bench(
    jobs: list[Job],
    inputs: list[Tensor],
    backend: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Time this backend; may be repeated (default: all three)."),
    ] = None,
    device: options.Device = None,
    threads: options.Threads = None,
    seconds: Annotated[float, Option(metavar="S", help="How long to call each backend.")] = 0.5,
    as_json: options.Json = False,
) -> None:
    """Time an operator on each backend.

    A call is the median from arrays in memory to an array in memory; the first call also loads or
    compiles the kernels. For OpenCL, kernels are timed by the device with its caches emptied, and
    transfers apart. The rate counts multiplications and additions for sums of products, and the
    bytes of the inputs and the output for everything else.
    """
    if not 0 <= seconds <= _LONGEST:
        raise TensoropError(f"seconds must be 0 to {_LONGEST}, not {seconds}")
    names = list(dict.fromkeys(backend or BACKENDS[1:]))

    def result(job: Job, name: str) -> dict[str, Any]:
        its_device = device if name == "opencl" or "opencl" not in names else None
        try:
            chosen = choose(job, name, its_device, threads)
            found = time_job(job, inputs, chosen, seconds)._asdict()
        except Unsupported as error:
            if backend or its_device:
                raise
            return {"name": name, "unsupported": str(error)}
        return {"name": name, "runs_on": chosen.describe().splitlines()[0], **found}

    def record(job: Job) -> dict[str, Any]:
        work = {"bytes": traffic(job), "operations": operations(job)}
        return {"out": job.out.to_json(), **work, "backends": [result(job, name) for name in names]}

    if as_json:
        print_json({"op": jobs[0].op.name, **by_output(jobs, record)})
    else:
        say("\n\n".join(_text(job, record(job)) for job in jobs))


def _text(job: Job, record: dict[str, Any]) -> str:
    results = record["backends"]
    work, unit = record["bytes"], "B/s"
    if record["operations"]:
        work, unit = record["operations"], "OP/s"

    def duration(seconds: float | None) -> str:
        return _scaled(seconds, "s") if seconds else ""

    def rate(seconds: float | None) -> str:
        return _scaled(work / seconds, unit) if seconds else ""

    rows = [["backend", "first call", "call", "rate", "kernels", "their rate", "transfers"]]
    for result in results:
        if "call" in result:
            call, kernels = result["call"], result["kernels"]
            row = [result["name"], duration(result["first_call"]), duration(call), rate(call)]
            rows.append([*row, duration(kernels), rate(kernels), duration(result["transfers"])])
    notes = [f"{r['name']}: {safe(r.get('runs_on') or r['unsupported'])}" for r in results]
    title = job.op.name if job.output == OUT else f"{job.op.name} {job.output}"
    return "\n".join([f"{title} -> {job.out}", table(rows), "", *notes])


def _scaled(value: float, unit: str) -> str:
    """Three digits and a metric prefix."""
    value = float(f"{value:.3g}")
    prefixes = {"T": 1e12, "G": 1e9, "M": 1e6, "k": 1e3, "": 1, "m": 1e-3, "u": 1e-6}
    prefix = next((prefix for prefix, size in prefixes.items() if value >= size), "")
    return f"{value / prefixes[prefix]:.3g} {prefix}{unit}"


bench = operator_group(_bench)
