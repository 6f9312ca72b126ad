#!/bin/sh
# Trains on two ranks: the demo, or whatever arguments of train follow.
exec "$(dirname "$0")/dinov2-win.sh" two-ranks "$@"
