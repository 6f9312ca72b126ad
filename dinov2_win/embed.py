"""`python -m dinov2_win.embed`, which is the same as `dinov2-win embed`."""

import sys

from dinov2_win.commands.spelling import command_line

main = command_line("embed")

if __name__ == "__main__":
    sys.exit(main())
