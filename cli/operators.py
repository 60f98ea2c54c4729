"""A subcommand for each operator, made from its declaration. run, validate and bench use it."""

import inspect
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

from typer import Argument, Option

from ..api.jobs import bind_outputs, operands
from ..ops import Job, Operator, all_operators, get_operator
from ..ops.declaration import OUT, only_job
from ..ops.parameters import REQUIRED, Parameter
from ..tensors.dtypes import parse_dtype
from ..tensors.errors import TensoropError, about, unknown
from ..tensors.files import load_tensor, split_reference
from ..tensors.tensor import Tensor
from . import options
from .describe import default_text, help_text, operand_usage, summary
from .groups import LazyGroup, command, keyword, set_parameters

_PREFIX = "parameter_"  # keeps an operator's parameters apart from the command's own options


def operator_group(action: Callable[..., None]) -> LazyGroup:
    """`action(jobs, inputs, ...)` as a command for every operator.

    It gets a job for each output. Its further parameters are typer options, and its docstring is
    the group's help.
    """
    build = partial(operator_command, action)
    return LazyGroup("operator", operator_summaries, build, help=inspect.getdoc(action))


def operator_summaries() -> dict[str, str]:
    return {name: summary(op) for name, op in sorted(all_operators().items())}


def by_output(jobs: Sequence[Job], record: Callable[[Job], dict[str, Any]]) -> dict[str, Any]:
    """For JSON: the record of the only output, or of each under `outputs`."""
    if len(jobs) == 1:
        return record(jobs[0])
    return {"outputs": {job.output: record(job) for job in jobs}}


def _operand_files(op: Operator, references: list[str]) -> dict[str, str]:
    """The file of each operand. `NAME=FILE` names its operand, unless a file is called so."""
    positional, named = [], {}
    for reference in references:
        name, equals, file = reference.partition("=")
        if not (equals and name.isidentifier()) or os.path.exists(split_reference(reference)[0]):
            positional.append(reference)
        elif not op.has_operand(name.lower()):  # the usage line has them in capitals
            error = unknown("operand", name, [p.name for p in op.operands])
            raise TensoropError(f"{reference}: no such file, and an {error}")
        elif name.lower() in named:
            raise TensoropError(f"{op.name}: {name} is given twice")
        else:
            named[name.lower()] = file
    return op.name_operands(positional, named)


def _load(
    op: Operator,
    references: list[str],
    params: dict[str, Any],
    quant: options.Quants = None,
    input_dtype: options.InputDtypes = None,
    input_shape: options.InputShapes = None,
    out_dtype: Annotated[
        str | None, Option(metavar="TYPE", help="Refuse the job unless its output has this type.")
    ] = None,
    out_shape: Annotated[
        str | None, Option(metavar="N,N", help="Refuse the job unless its output has this shape.")
    ] = None,
) -> tuple[Sequence[Job], list[Tensor]]:
    files = _operand_files(op, references)
    names = list(files)
    dtypes = options.input_dtypes(input_dtype, names)
    shapes = options.input_shapes(input_shape, names)
    inputs = {name: load_tensor(files[name], dtypes.of(name), shapes.of(name)) for name in names}
    jobs = bind_outputs(op.name, inputs, params, options.parse_quants(quant, [*names, OUT]))
    with about("the declared output"):
        dtype = None if out_dtype is None else parse_dtype(out_dtype)
        shape = None if out_shape is None else options.parse_shape(out_shape)
    if dtype or shape is not None:
        only_job(jobs).check_output(dtype, shape)
    return jobs, operands(jobs[0], inputs)


def operator_command(action: Callable[..., None], name: str) -> Any:
    """None if there is no such operator."""
    op = get_operator(name)
    if op is None:
        return None
    loading = list(inspect.signature(_load).parameters.values())[3:]
    own = list(inspect.signature(action).parameters.values())[2:]

    def invoke(references: list[str] | None, **given: Any) -> None:
        params = {name: given.pop(_PREFIX + name) for name in op.parameters}
        jobs, inputs = _load(op, references or [], params, *(given.pop(p.name) for p in loading))
        action(jobs, inputs, **given)

    files = Argument(
        metavar=operand_usage(op), help="Each is FILE, FILE:NAME or -, in order or after OPERAND=."
    )
    files.hidden = not op.operands
    default = inspect.Parameter.empty if op.operands else None
    declared = [
        keyword("references", Annotated[list[str] | None, files], default),
        *map(_option, op.parameters.values()),
        *(p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *loading)),
    ]
    set_parameters(invoke, declared)
    return command(invoke, op.name, help=help_text(op))


def _option(parameter: Parameter) -> inspect.Parameter:
    """Values stay text here: the operator parses them, as it does from Python and from files."""
    name, flag = _PREFIX + parameter.name, parameter.name.replace("_", "-")
    text = parameter.help
    if parameter.default is REQUIRED:
        text += "  [required]"
    elif parameter.default is not None:
        text += f"  [default: {default_text(parameter)}]"
    if parameter.is_flag:
        return keyword(name, Annotated[bool | None, Option(f"--{flag}/--no-{flag}", help=text)])
    metavar, choices = parameter.syntax.metavar, list(parameter.choices)
    if choices:
        metavar, text = "NAME", f"{text}  [{', '.join(choices)}]"
    option = Option(f"--{flag}", metavar=metavar, help=text, autocompletion=lambda: choices)
    return keyword(name, Annotated[str | None, option])
