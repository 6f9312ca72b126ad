"""`python -m dinov2_win.evaluate`, which is the same as `dinov2-win evaluate`."""

import sys

from dinov2_win.commands.spelling import command_line

main = command_line("evaluate")

if __name__ == "__main__":
    sys.exit(main())
