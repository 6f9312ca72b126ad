"""`python -m dinov2_win.app`, which is the same as `dinov2-win app`."""

import sys

from dinov2_win.commands.spelling import command_line

main = command_line("app")

if __name__ == "__main__":
    sys.exit(main())
