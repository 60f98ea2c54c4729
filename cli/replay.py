"""tensorop replay."""

from typing import Annotated, Any

from typer import Argument, Option

from ..api import replaying
from ..cases.saving import FAILURES
from . import options, reporting
from .compare import DUMP_HELP, Everything
from .golden import Inputs, Profile, named_inputs
from .report_files import check_report_paths, write_report
from .terminal import conclude, progress, use_colour


@reporting.tolerance_options()
def replay(
    model: Annotated[str, Argument(metavar="MODEL", help="An ONNX or TFLite file.")],
    dump: Annotated[str, Argument(metavar="DUMP", help=DUMP_HELP)],
    inputs: Inputs = None,
    rename: Annotated[
        list[str] | None,
        Option(metavar="REGEX=TEXT", help="Rewrite the names in DUMP before matching."),
    ] = None,
    profile: Profile = None,
    allow_unchecked: Annotated[
        bool, Option("--allow-unchecked", help="Exit 0 even if some nodes could not be checked.")
    ] = False,
    save: Annotated[
        str, Option(metavar="DIR", help="The folder for the goldens of failed nodes.")
    ] = FAILURES,
    everything: Everything = False,
    explain: reporting.Explain = True,
    as_json: options.Json = False,
    junit: reporting.Junit = None,
    html: reporting.Html = None,
    force: options.Force = False,
    **tolerance: Any,
) -> None:
    """Recompute each node of a model from the dumped tensors, and name those that add error.

    Names match as they are, sanitized, or by tensor index. Each node is judged as validate would
    judge it, on its dumped inputs, so inherited error fails nothing. Quantized nodes of one type
    must all fit one runtime's profile. Where tensors are missing, the span between those present
    is checked, against a measured tolerance.
    """
    check_report_paths(junit, html, force=force)
    with progress("replaying") as advance:
        report = replaying.replay(
            model,
            dump,
            inputs=named_inputs(inputs),
            rename=rename,
            profile=profile,
            allow_unchecked=allow_unchecked,
            save=save,
            explain=explain,
            progress=advance,
            **tolerance,
        )
    title = f"{model} replayed from {dump}"
    if junit:
        from ..checks.report.junit import junit_xml, node_outcomes

        write_report(junit, junit_xml(title, node_outcomes(report)))
    if html:
        from ..checks.report.page import model_page

        write_report(html, model_page(report, title).encode())
    conclude(report, as_json, lambda: report.text(use_colour(), everything))
