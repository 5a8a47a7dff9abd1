"""One process of a job's trial. `node` starts it, under torchrun or in a container if need be."""

import dataclasses
import signal
import sys
from pathlib import Path
from typing import Any

from timetrial.runners.backends import session
from timetrial.runners.slurm.batch import Batch
from timetrial.runners.trials import trial


def main(folder: str, index: str, address: str, node: str, kind: str, is_shared: str) -> int:
    job, search_path = Batch(Path(folder)).read(int(index))
    options = job.options
    if not options.slurm_image:
        sys.path += [entry for entry in search_path if entry not in sys.path]
    # A record must not hold the set-up lines, which may have a key in them.
    changes: dict[str, Any] = dict.fromkeys(options.slurm)
    if address and options.framework == "jax":
        changes |= {"coordinator_address": address, "num_processes": options.slurm_nodes}
        changes["process_id"] = int(node)
    options = dataclasses.replace(options, **changes)
    job = dataclasses.replace(job, options=options, node_kind=kind, shares_node=is_shared == "True")
    return 128 + number if (number := trial.run(job).signal) else 0


if __name__ == "__main__":
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # `node` turns it into SIGTERM.
    try:
        sys.exit(main(*sys.argv[1:]))
    except Exception as error:
        sys.exit(session.report(error))
