"""Random pipelines against a plain sequential reference."""

from hypothesis import given, settings
from hypothesis import strategies as st

from aioloader import Loader, source
from tests.resume import check_resume, samples_in
from tests.support import AsyncNumbers, AsyncStream, ListedNumbers, Numbers, Stream, examples, load

SOURCES = [
    range,
    Numbers,
    AsyncNumbers,
    ListedNumbers,
    Stream,
    AsyncStream,
    lambda n: lambda epoch: Numbers(n),
]
KINDS = ["map", "async", "list", "filter", "flat_map", "skip", "take", "repeat", "batch", "drop_last"]


def steps(kinds):
    return st.lists(st.tuples(st.sampled_from(kinds), st.integers(1, 5)), max_size=5)


def stage(kind, k):
    """The stage as a method call on a pipeline, and as a function of a list."""

    def change(n):
        return 3 * n + k

    async def change_async(n):
        return change(n)

    def keep(n):
        return n % (k + 1)

    def fail_or_keep(n):
        return n + 0 // keep(n)

    def spread(n):
        return [n + each for each in range(n % (k + 1))]

    def sums(items, whole):
        return [sum(items[at : at + k]) for at in range(0, len(items) - (len(items) % k if whole else 0), k)]

    def changed(items):
        return list(map(change, items))

    return {
        "map": (lambda p, c: p.map(change, concurrency=c), changed),
        "async": (lambda p, c: p.map(change_async, concurrency=c), changed),
        "list": (lambda p, c: p.map(changed, batch_size=k, concurrency=c), changed),
        "filter": (lambda p, c: p.filter(keep, concurrency=c), lambda items: list(filter(keep, items))),
        "skip": (
            lambda p, c: p.map(fail_or_keep, errors="skip", concurrency=c),
            lambda items: list(filter(keep, items)),
        ),
        "flat_map": (
            lambda p, c: p.flat_map(spread, concurrency=c),
            lambda items: [m for n in items for m in spread(n)],
        ),
        "take": (lambda p, c: p.take(4 * k), lambda items: items[: 4 * k]),
        "repeat": (lambda p, c: p.repeat(k % 3 + 1), lambda items: items * (k % 3 + 1)),
        "batch": (lambda p, c: p.batch(k, collate=sum), lambda items: sums(items, False)),
        "drop_last": (lambda p, c: p.batch(k, collate=sum, drop_last=True), lambda items: sums(items, True)),
        "window": (lambda p, c: p.shuffle(window=2 * k), None),
    }[kind]


def build(make, length, chosen, concurrency):
    pipeline = source(make(length))
    for kind, k in chosen:
        pipeline = stage(kind, k)[0](pipeline, concurrency)
    return pipeline


def reference(length, chosen):
    items = list(range(length))
    for kind, k in chosen:
        items = stage(kind, k)[1](items)
    return items


OPTIONS = st.fixed_dictionaries(
    {
        "prefetch": st.sampled_from([0, 1, 4]),
        "memory": st.sampled_from([1, 2000, "1GiB"]),
        "max_skipped": st.none(),
    }
)
CONCURRENCY = st.sampled_from([1, 3, "auto"])


@settings(max_examples=examples(300))
@given(st.sampled_from(SOURCES), st.integers(0, 60), steps(KINDS), CONCURRENCY, OPTIONS)
def test_a_pipeline_gives_what_a_plain_loop_would(make, length, chosen, concurrency, options):
    with Loader(build(make, length, chosen, concurrency), **options) as loader:
        expected = reference(length, chosen)
        assert [batch for batch in iter(loader)] == expected  # noqa: C416
        assert list(loader) == expected
        try:
            known = len(loader)
        except TypeError:
            return
        assert known == len(expected)


@given(st.sampled_from(SOURCES), st.integers(0, 60), steps(KINDS[:-2]), CONCURRENCY, OPTIONS)
def test_unordered_gives_the_same_samples(make, length, chosen, concurrency, options):
    batches = load(build(make, length, chosen, concurrency).batch(4, collate=list), ordered=False, **options)
    assert samples_in(batches) == samples_in(reference(length, chosen))


@given(st.sampled_from(SOURCES), st.integers(0, 25), steps([*KINDS, "window"]), OPTIONS, st.integers(0, 999))
def test_a_random_pipeline_resumes(make, length, chosen, options, cut):
    check_resume(lambda c: build(make, length, chosen, c), cuts=[cut], epochs=1, **options)


@given(st.sampled_from(SOURCES), st.integers(0, 25), steps([*KINDS[:-2], "window"]), OPTIONS, st.integers(0, 999))
def test_a_random_unordered_pipeline_resumes(make, length, chosen, options, cut):
    check_resume(lambda c: build(make, length, chosen, c), ordered=False, cuts=[cut], epochs=1, **options)
