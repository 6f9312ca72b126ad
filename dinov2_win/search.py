"""`python -m dinov2_win.search`, which is the same as `dinov2-win search`."""

import sys

from dinov2_win.commands.spelling import command_line

main = command_line("search")

if __name__ == "__main__":
    sys.exit(main())
