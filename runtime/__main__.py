"""`python -m runtime`, the same as `tandem`."""

import sys

from runtime.cli import main

sys.exit(main())
