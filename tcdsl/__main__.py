"""`python -m tcdsl` is the `tcdsl` command."""

import sys

from tcdsl.cli import main

if __name__ == "__main__":
    sys.exit(main())
