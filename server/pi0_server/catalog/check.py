"""`pi0-serve --policies FILE --check`."""

from collections.abc import Mapping

from pi0_model.errors import SetupError
from pi0_server.catalog.catalog import canary_problem
from pi0_server.catalog.file import Entry
from pi0_server.monitoring.logs import describe_error
from pi0_server.policies.report import check_checkpoint


def check_policies(entries: Mapping[str, Entry]) -> None:
    """Print a report for each checkpoint. One that fails does not hide the others' problems."""
    problems = []
    for name, entry in entries.items():
        canary = f"the canary of {name!r} ({100 * entry.share:g}% of robots)"
        recipes = []
        for title, source in zip((f"the policy {name!r}", canary), entry.sources, strict=False):
            try:
                report = check_checkpoint(source.located())
            except Exception as error:
                problems.append(f"{title}: {describe_error(error)}")
            else:
                print(f"== {title} ==\n\n{report.text}\n", flush=True)
                recipes.append(report.recipe)
        if len(recipes) == 2 and (problem := canary_problem(name, *recipes)):
            problems.append(problem)
    if problems:
        raise SetupError("; ".join(problems))
