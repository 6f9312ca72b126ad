"""Check that this machine can train, and say how to fix what stands in the way."""

import sys

from dinov2_win.cli.parsing import Parser, command
from dinov2_win.diagnostics.checks import run_checks
from dinov2_win.diagnostics.machine import describe_machine


def build_parser() -> Parser:
    """Declare the command's flags."""
    parser = Parser("doctor", __doc__)
    parser.add_argument("--device", choices=("auto", "cuda", "cpu"), default="auto")
    return parser


@command
def main(argv: list[str]) -> int:
    """Print the findings, and return the exit code."""
    args = build_parser().parse_args(argv)
    for heading, text in describe_machine().items():
        print(f"{heading + ':':12}{text}")

    problems = 0
    for finding in run_checks(args.device):
        if finding.fix:
            problems += 1
            print(f"PROBLEM  {finding.text}")
            print(f"         Fix: {finding.fix}")
        else:
            print(f"ok       {finding.text}")
    print(f"Problems found: {problems}." if problems else "All is well.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
