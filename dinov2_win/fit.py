"""`python -m dinov2_win.fit`, which is the same as `dinov2-win fit`."""

import sys

from dinov2_win.commands.spelling import command_line

main = command_line("fit")

if __name__ == "__main__":
    sys.exit(main())
