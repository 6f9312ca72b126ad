"""`python -m dinov2_win.app`, which is the same as `dinov2-win app`."""

import sys

from dinov2_win.app import main

sys.exit(main())
