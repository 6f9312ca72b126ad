"""Check that this machine can train, and say how to fix what stands in the way."""

import sys

from dinov2_win.cli.parsing import Parser, command
from dinov2_win.diagnostics.diagnosis import findings, machine


def build_parser() -> Parser:
    parser = Parser("doctor", __doc__)
    parser.add_argument("--device", choices=("auto", "cuda", "cpu"), default="auto")
    return parser


@command
def main(argv: list[str]) -> int:
    args = build_parser().parse_args(argv)
    for name, value in machine().items():
        print(f"{name + ':':12}{value}")
    problems = 0
    for text, fix in findings(args.device):
        print(f"PROBLEM  {text}\n         Fix: {fix}" if fix else f"ok       {text}")
        problems += bool(fix)
    print(f"Problems found: {problems}." if problems else "All is well.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
