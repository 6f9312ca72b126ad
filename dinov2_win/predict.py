"""`python -m dinov2_win.predict`, which is the same as `dinov2-win predict`."""

import sys

from dinov2_win.commands.spelling import command_line

main = command_line("predict")

if __name__ == "__main__":
    sys.exit(main())
