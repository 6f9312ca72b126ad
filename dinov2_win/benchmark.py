"""`python -m dinov2_win.benchmark`, which is the same as `dinov2-win benchmark`."""

import sys

from dinov2_win.commands.spelling import command_line

main = command_line("benchmark")

if __name__ == "__main__":
    sys.exit(main())
