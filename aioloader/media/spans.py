"""The options that say which part of a sound or a video is wanted."""

import math
import numbers
from typing import Literal, get_args

Start = float | Literal["random"]
PastEnd = Literal["raise", "trim", "pad"]


def positive(option: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{option} must be a number, not {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{option} must be a positive number, not {value}")
    return float(value)


def check_span(start: object, past_end: object, length_option: str, length: object) -> None:
    if past_end not in get_args(PastEnd):
        raise ValueError(f"past_end must be 'raise', 'trim' or 'pad', not {past_end!r}")
    if start == "random":
        if length is None:
            raise ValueError(f"start='random' needs {length_option}=, the length of the clip")
    elif isinstance(start, bool) or not isinstance(start, numbers.Real):
        raise TypeError(f"start must be a number of seconds or 'random', not {start!r}")
    elif not 0 <= float(start) < math.inf:
        raise ValueError(f"start must be 0 or more seconds, not {start}")


def too_short(found: str, wanted: str) -> ValueError:
    return ValueError(f"it has only {found} of the {wanted} asked for: pass past_end='trim' or 'pad' to accept that")


def starts_too_late(start: float) -> ValueError:
    return ValueError(f"it ends before start={start:g}")
