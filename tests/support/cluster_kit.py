"""Starts real ranks and hosts on loopback.

Importing a framework is most of a tiny run's time. So, as a script, this file runs several commands
one after another in one process: each argument is a JSON list of flags.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile

import psutil
import trials

from timetrial.runners import dispatch

RUNNER = str(trials.ROOT / "runners" / "submission_runner.py")


def script(*commands):
    """The arguments for a Python launcher that run `timetrial run` with each list of flags."""
    return [RUNNER, *commands[0]] if len(commands) == 1 else [__file__, *map(json.dumps, commands)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(*commands, nodes=1, per_node=2, env=()):
    """Returns each node's finished launcher."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={per_node}"]
    launcher += [f"--nnodes={nodes}", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    lines = [[*launcher, f"--node_rank={node}", *script(*commands)] for node in range(nodes)]
    return together(lines, [loopback | dict(env)] * nodes)


def jax_hosts(flags, devices_each=1, env=()):
    """Two hosts. RANK is only for the tests' plug-ins."""
    address = f"127.0.0.1:{free_port()}"
    cluster = [f"--coordinator_address={address}", "--num_processes=2"]
    shared = {"JAX_COORDINATOR_BIND_ADDRESS": address, "JAX_NUM_CPU_DEVICES": str(devices_each)}
    lines = [[sys.executable, RUNNER, *flags, *cluster, f"--process_id={n}"] for n in range(2)]
    return together(lines, [shared | dict(env) | {"RANK": str(n)} for n in range(2)])


def together(lines, environments, timeout=600):
    """Runs the command lines side by side. Both output streams end up in `stdout`."""
    inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    with contextlib.ExitStack() as stack:
        started = []
        for line, env in zip(lines, environments, strict=True):
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            process = psutil.Popen(
                line, env=inherited | env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            stack.callback(_end, process)
            started.append((process, log))
        statuses = [int(process.wait(timeout)) for process, _ in started]
        for _, log in started:
            log.seek(0)
        return [
            subprocess.CompletedProcess(line, status, log.read())
            for line, status, (_, log) in zip(lines, statuses, started, strict=True)
        ]


def _end(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in (*process.children(recursive=True), process):
            member.kill()


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        if status := dispatch.main(["run", *json.loads(argument)]):
            sys.exit(status)
