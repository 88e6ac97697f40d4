"""Python runs this as it starts, which gives the children of a process with the simulated device one too."""

import os

if "BOXWRIGHT_SIMULATED_SM" in os.environ:
    from tests import simulator

    simulator.install(int(os.environ[simulator.VARIABLE]))
