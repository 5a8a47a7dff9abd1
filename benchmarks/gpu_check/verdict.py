"""How each check ended, as a record and for people."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from timetrial.benchmarks import result_files
from timetrial.common.storage import Folder
from timetrial.runners.trials import provenance


@dataclasses.dataclass(frozen=True)
class Outcome:
    check: str
    passed: bool
    detail: str


def write(folder: Path, outcomes: Sequence[Outcome], seconds: float) -> str:
    """Returns the text of verdict.txt."""
    failed = [each.check for each in outcomes if not each.passed]
    lines = [f"{'ok' if o.passed else 'FAILED':<8}{o.check:<16}{o.detail}" for o in outcomes]
    ending = f"FAILED: {', '.join(failed)}" if failed else "Passed"
    text = "\n".join([*lines, "", f"{ending}, in {seconds:.0f} s. Records: {folder}"])
    record = result_files.make(
        "gpu_check",
        dimensions={},
        metrics={"passed": int(not failed), "wall_time_sec": seconds},
        checks=[dataclasses.asdict(each) for each in outcomes],
        provenance=provenance.of_machine(),
    )
    result_files.write(Folder.at(folder), "verdict", record)
    (folder / "verdict.txt").write_text(text + "\n")
    return text
