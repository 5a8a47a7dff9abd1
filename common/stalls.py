"""When a trial has waited so long for data that its seconds say more of the loader."""

MOST_SHARE = 0.05
# In a run of a few steps, less than this is the noise of starting.
_LEAST_SEC = 0.5


def is_excessive(stall_sec: float, training_sec: float) -> bool:
    return stall_sec >= _LEAST_SEC and stall_sec > MOST_SHARE * training_sec > 0
