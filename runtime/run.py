"""`python -m runtime.run`, the same as `tandem run`."""

import sys

from runtime.cli import script

if __name__ == "__main__":
    sys.exit(script("run"))
