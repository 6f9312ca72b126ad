"""`python -m dinov2_win.doctor`, which is the same as `dinov2-win doctor`."""

import sys

from dinov2_win.commands.spelling import command_line

main = command_line("doctor")

if __name__ == "__main__":
    sys.exit(main())
