"""The one fault policy."""

import asyncio
import weakref

import pytest

from aioloader import LoaderError
from aioloader.engine.faults import FaultPolicy
from tests.support import notes


def actions(policy, error, **options):
    return [policy.decide(error, "here", tries, **options).action for tries in range(3)]


@pytest.mark.parametrize("errors", ["raise", "skip"])
def test_retries_come_first_and_then_what_errors_says(errors):
    assert actions(FaultPolicy(retries=2, errors=errors), ValueError()) == ["retry", "retry", errors]


def test_nothing_gets_past_a_final_error_or_one_that_is_no_exception():
    policy = FaultPolicy(retries=2, errors="skip")
    assert actions(policy, ValueError(), final=True) == actions(policy, KeyboardInterrupt()) == ["raise"] * 3


def test_an_errors_function_sees_the_note_and_chooses():
    policy = FaultPolicy(errors=lambda error: "skip" if "on sample 1" in notes(error) else "raise")
    assert [policy.decide(ValueError(), f"on sample {n}").action for n in (1, 2)] == ["skip", "raise"]


@pytest.mark.parametrize(("errors", "kind"), [(lambda _: 1 / 0, ZeroDivisionError), (lambda _: True, ValueError)])
def test_a_broken_errors_function_is_itself_raised(errors, kind):
    action, error = FaultPolicy(errors=errors).decide(KeyError(), "here")
    assert (action, type(error)) == ("raise", kind) and "raised here" in notes(error)


@pytest.mark.parametrize("kind", [StopIteration, StopAsyncIteration, asyncio.CancelledError, GeneratorExit])
def test_an_error_cannot_pass_for_the_end_of_the_epoch(kind):
    error = FaultPolicy().decide(kind(), "here").error
    assert type(error) is LoaderError and type(error.__cause__) is kind


def test_a_skip_keeps_its_traceback_as_text_alone():
    held = []

    def fail():
        held.append(weakref.ref(sample := {"large"}))
        raise ValueError(len(sample))

    try:
        fail()
    except ValueError as raised:
        error = FaultPolicy(errors="skip").decide(raised, "here").error
    assert "in fail" in notes(error) and held[0]() is None
