"""`python -m dinov2_win.export`, which is the same as `dinov2-win export`."""

import sys

from dinov2_win.commands.spelling import command_line

main = command_line("export")

if __name__ == "__main__":
    sys.exit(main())
