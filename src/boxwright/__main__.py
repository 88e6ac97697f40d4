"""`python -m boxwright`, which `torchrun -m boxwright` also runs."""

import sys

from boxwright.cli import main

sys.exit(main())
