"""`python -m dinov2_win.describe`, which is the same as `dinov2-win describe`."""

import sys

from dinov2_win.commands.spelling import command_line

main = command_line("describe")

if __name__ == "__main__":
    sys.exit(main())
