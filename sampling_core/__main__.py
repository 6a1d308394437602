"""`python -m sampling_core` runs the `sampling-core` command, which is a package of its own."""

import sys

from sampling_tools import main

if __name__ == "__main__":
    sys.exit(main())
