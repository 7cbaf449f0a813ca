"""The hook that interrupted these runs. It does nothing unless the file `interrupt` exists."""

import os
import signal
import time
from pathlib import Path

import fedgraph


@fedgraph.register_hook("sample_interrupt")
class Interrupt(fedgraph.Hook):
    def on_round_end(self, state):
        if (state.client, state.round) == ("b", 3) and Path("interrupt").exists():
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(1)
