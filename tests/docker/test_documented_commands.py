"""Most commands on these pages need hardware. Their flags, at least, must be ours."""

import re
import shlex

import pytest
from trials import ROOT

from timetrial.runners.commands import run_flags
from timetrial.runners.sweeps.request import Request


def runs(page):
    """Each command's words from --framework or -f on, which the pages always put first."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    for line in "".join(blocks).replace("\\\n", "").splitlines():
        if start := re.search(r"--framework=|-f (?=pytorch|jax)", line):
            yield shlex.split(line[start.start() :].removesuffix('"'))


@pytest.mark.parametrize(
    ("page", "count"), [("hardware.md", 7), ("docker.md", 3), ("cluster.md", 1)]
)
def test_the_flags_make_a_valid_request(entrypoint, page, count):
    commands = list(runs(page))
    assert len(commands) == count
    for arguments in commands:
        request = Request.of(run_flags.parse(entrypoint.long_flags(arguments)))
        assert request.trials
