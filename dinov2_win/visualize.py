"""`python -m dinov2_win.visualize`, which is the same as `dinov2-win visualize`."""

import sys

from dinov2_win.commands.spelling import command_line

main = command_line("visualize")

if __name__ == "__main__":
    sys.exit(main())
