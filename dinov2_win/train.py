"""`python -m dinov2_win.train`, which is the same as `dinov2-win train`."""

import sys

from dinov2_win.commands.spelling import command_line

main = command_line("train")

if __name__ == "__main__":
    sys.exit(main())
