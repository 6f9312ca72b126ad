#!/bin/sh
# Runs the tests. Arguments go to pytest.
exec "$(dirname "$0")/dinov2-win.sh" test "$@"
