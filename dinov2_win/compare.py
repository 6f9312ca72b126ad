"""`python -m dinov2_win.compare`, which is the same as `dinov2-win compare`."""

import sys

from dinov2_win.commands.spelling import command_line

main = command_line("compare")

if __name__ == "__main__":
    sys.exit(main())
