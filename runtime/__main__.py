"""`python -m runtime`, the same as `tandem`."""

import sys

from runtime.cli import script

sys.exit(script())
