import dataclasses
import json
from collections import Counter
from typing import Annotated

import typer


def check(
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON, for a bug report.")] = False,
) -> None:
    """Test each feature on this machine's devices, by comparing small models with plain training."""
    from perfkit.cli.self_check import suite
    from perfkit.core.devices import accelerators

    machine = suite.describe_machine()
    versions = {"Python": machine["python"], **machine["packages"]}
    typer.echo(", ".join(f"{name} {version}" for name, version in versions.items() if version), err=as_json)
    typer.echo(", ".join(f"{name} ({kind})" for name, kind in machine["devices"].items()) + "\n", err=as_json)
    results = []
    for each in suite.checks_for(list(map(str, accelerators()))):
        results.append(suite.run(each))
        typer.echo(results[-1], err=as_json)
    counts = Counter(result.status for result in results)
    tally = f"\n{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped"
    typer.echo(tally, err=as_json)
    if as_json:
        checks = list(map(dataclasses.asdict, results))
        typer.echo(
            json.dumps({"format": "perfkit.check", "version": 1, **machine, "checks": checks}, indent=1)
        )
    elif counts["failed"]:
        typer.echo("`perfkit check --json` gives each failure's traceback, for a bug report.")
    raise typer.Exit(1 if counts["failed"] else 0)
