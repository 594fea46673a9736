"""Sending failures between processes."""

import dataclasses
import pickle

from aioloader.errors import LoaderError
from aioloader.executors.job import Failure
from aioloader.executors.stacks import raised_at


def portable(failure: Failure) -> Failure:
    """The failure with its traceback as a note, and an error that is sure to survive pickling."""
    error = failure.error
    note = f"worker's traceback:\n{raised_at(error).rstrip()}"
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        error = LoaderError(f"{type(error).__name__}: {error}")
    error.add_note(note)
    return dataclasses.replace(failure, error=error)
