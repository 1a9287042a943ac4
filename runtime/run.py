"""`python -m runtime.run`, the same as `tandem run`."""

import sys

from runtime.cli import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
