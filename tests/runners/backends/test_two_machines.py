"""Two nodes in network namespaces of their own, whose host names lead to loopback, as on Debian."""

import os
import shutil
import subprocess
import sys

import cluster_kit
import pytest
import trials
from optional_tools import lacking

TWO_NODES = """
set -e
node() { "$PYTHON" -m torch.distributed.run --nnodes=2 --master_port=29500 "$@"; }
export -f node
hostname localhost
ip link set lo up
ip link add first type veth peer name second
unshare -n bash -ec '
  touch apart
  until ip addr add 192.0.2.2/24 dev second 2>/dev/null; do sleep 0.1; done
  ip link set lo up && ip link set second up
  node --node_rank=1 --master_addr=192.0.2.1 "$@"' - "$@" &
until [ -e apart ]; do sleep 0.1; done
ip link set second netns $!
ip addr add 192.0.2.1/24 dev first && ip link set first up
node --node_rank=0 --master_addr=127.0.1.1 "$@"
wait $!
"""


@pytest.mark.slow
def test_gloo_finds_the_other_node_with_no_setting(lab):
    unshare = ["unshare", "--map-root-user", "--net", "--uts", "--pid", "--kill-child"]
    probe = [*unshare, "ip", "link", "add", "type", "veth"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        lacking("namespaces", "needs iproute2, and the right to make network namespaces")
    env = {k: v for k, v in os.environ.items() if k != "GLOO_SOCKET_IFNAME"}
    script = cluster_kit.script(lab.flags("pytorch"))
    done = subprocess.run(
        [*unshare, "--mount-proc", "bash", "-c", TWO_NODES, "-", *script],
        env=env | {"PYTHON": sys.executable},
        cwd=lab.path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert trials.result(lab.trial("pytorch"))["provenance"]["devices"]["processes"] == 2
