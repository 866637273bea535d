"""``python -m ssnet_torch``, the same as ``ssnet``."""

import sys

from ssnet_torch.cli import main

if __name__ == "__main__":
    sys.exit(main())
