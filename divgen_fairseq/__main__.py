"""`python -m divgen_fairseq` is the `divgen` command, for a checkout that is not installed."""

import sys

from divgen_fairseq.cli import main

if __name__ == "__main__":
    sys.exit(main())
