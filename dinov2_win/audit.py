"""`python -m dinov2_win.audit`, which is the same as `dinov2-win audit`."""

import sys

from dinov2_win.commands.spelling import command_line

main = command_line("audit")

if __name__ == "__main__":
    sys.exit(main())
