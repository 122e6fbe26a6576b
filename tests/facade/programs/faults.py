"""What befalls the test's scripts, which otherwise know nothing of shardrun.

The file `plan.json` maps a moment, such as "step 3", to what happens when a rank first comes to it.
"""

import json
import os
import signal
import subprocess
import time
from pathlib import Path


def at(moment):
    plan = json.loads(Path("plan.json").read_text()) if Path("plan.json").exists() else {}
    if moment not in plan or os.environ["RANK"] != "0" or Path(f"came to {moment}").exists():
        return
    Path(f"came to {moment}").touch()
    if plan[moment] in ("save", "stop"):
        subprocess.run(["shardrun", plan[moment], "logs", "--no_wait"], check=True)
        # The request has to reach this rank.
        time.sleep(0.3)
    else:
        os.kill(os.getpid(), signal.Signals[plan[moment]])
