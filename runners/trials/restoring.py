"""Brings a trial back from its newest checkpoint, and says what is not as it was."""

from timetrial.common.errors import UsageError
from timetrial.runners.base import console
from timetrial.runners.checkpoints import store
from timetrial.runners.trials import resuming, snapshot
from timetrial.runners.trials.setup import Setup
from timetrial.runners.trials.snapshot import RunnerState, Snapshots


def restore(setup: Setup, snapshots: Snapshots) -> tuple[RunnerState | None, bool]:
    """The saved state if there is any, and whether the plug-in has been edited since."""
    ranks = setup.backend.ranks
    say = console.say if ranks.is_leader else lambda message: None
    files = store.read_newest(setup.job.folder, ranks)
    if files is None:
        say("There is no checkpoint yet, so the trial starts from step 0.")
        return None, False
    before = snapshot.read_runner_state(files).conditions
    setup.update_provenance()
    changed = resuming.changes(before, resuming.conditions(setup.provenance))
    is_edited = any(ranks.gather(resuming.is_edited(changed)))
    if is_edited and (difference := max(ranks.gather(snapshots.misfit(files) or ""))):
        raise misfit(setup, difference)

    saved = snapshots.restore(files)
    progress = saved.progress
    setup.clock.add(saved.time_buckets_sec)
    setup.metrics.take()  # What the plug-in logs as it starts is in the log already.
    setup.earlier = before
    setup.algorithm.point.read.update(progress.hyperparameters_read)
    setup.referee.note_stop()
    say(f"Resuming at step {progress.step:,}, {progress.training_sec:,.2f} s.")
    for what in changed:
        progress.mark_non_standard(f"the {what} changed during the trial")
    for part in dict.fromkeys(part for lost in ranks.gather(saved.lost) for part in lost):
        if progress.mark_non_standard(reason := f"a resume didn't restore {part}"):
            setup.warn(f"{reason}. The run is marked non-standard: see docs/checkpoints.md.")
    if is_edited:
        setup.warn(
            "the settings saved in the optimizer state, such as a learning rate, win over the "
            "edited plug-in's. To use the new ones, start again with --overwrite."
        )
    return saved, is_edited


def misfit(setup: Setup, why: str) -> UsageError:
    return UsageError(
        f"can't resume {setup.job.folder}: its saved state doesn't fit the edited plug-in: {why}.\n"
        "Go back to the plug-in in its source_<n> folder, or start again with --overwrite."
    )
