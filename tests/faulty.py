"""Ways for a sample to go wrong, in a module that workers can import."""

import ctypes
import faulthandler
import os
import random
import re
import signal
import sys
import time

import numpy as np
import torch

_WINDOWS = sys.platform == "win32"


class Stubborn(Exception):
    """Its constructor does not take its own `args`, so plain pickling cannot rebuild it."""

    def __init__(self, code, *, detail):
        super().__init__(f"{code}: {detail}")


def go_wrong(how):
    if how == "raise":
        raise Stubborn(7, detail="bad sample")  # the faulty line
    if how == "segfault":  # On Windows, ctypes turns a crash into an exception.
        faulthandler._read_null() if _WINDOWS else ctypes.string_at(0)  # the faulty line
    if how == "abort":
        os.abort()  # the faulty line
    if how == "exit":
        os._exit(3)  # the faulty line
    if how == "sys.exit":
        sys.exit(0)  # the faulty line
    if how == "killed":
        os.kill(os.getpid(), signal.SIGTERM if _WINDOWS else signal.SIGKILL)
    if how == "wait":
        time.sleep(600)  # the faulty line
    if how == "c loop":
        re.match("(a+)+b", "a" * 99)  # the faulty line
    while how == "loop": pass  # the faulty line  # noqa: E701  # fmt: skip


CAUSES = {
    "raise": "7: bad sample",
    "segfault": "SIGSEGV",
    "abort": "SIGABRT",
    "exit": "code 3",
    "sys.exit": "code 0",
    "killed": "SIGKILL",
}
if _WINDOWS:
    CAUSES |= {"segfault": "an access violation", "abort": "code 3", "killed": "code 15"}


def global_draws():
    return random.random(), float(np.random.random()), torch.rand(()).item()


class Faulty:
    def __init__(self, length, how=None, at=None):
        self.length, self.how, self.at = length, how, at

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == self.at:
            go_wrong(self.how)
        return index


class Images(Faulty):
    def __getitem__(self, index):
        return torch.full((3, 224, 224), float(super().__getitem__(index))), np.int64(index)
