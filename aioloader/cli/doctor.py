"""Find what would crash or hang at the first iteration: in this installation, or in your own dataset."""

import argparse
import dataclasses
import json

from aioloader.doctor.examine import examine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        nargs="?",
        metavar="module:name",
        help="a dataset, DataLoader, Pipeline or Loader, or a function without arguments that returns one",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--timeout", type=float, default=30, help="seconds before a step counts as hung (default: 30)")


def run(arguments: argparse.Namespace) -> int:
    checks = []
    for check in examine(arguments.target, arguments.timeout):
        checks.append(check)
        if not arguments.json:
            print(f"{check.status:<8}{check.name}: {check.detail}".replace("\n", "\n" + " " * 8), flush=True)
            if check.remedy:
                print(f"{'':<8}remedy: {check.remedy}")
    fault = next((check.name for check in checks if check.status == "FAULT"), None)
    if arguments.json:
        report = {"ok": not fault, "first_fault": fault, "checks": list(map(dataclasses.asdict, checks))}
        print(json.dumps(report, indent=2))
    else:
        print(f"\nThe first step that fails: {fault}" if fault else "\nNo fault found.")
    return 1 if fault else 0
