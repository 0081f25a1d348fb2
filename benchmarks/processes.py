"""Timing each contender in several fresh processes of its own, which take turns.

In one process they would share a heap, and each one's frees would decide the other's page faults.
"""

import contextlib
import functools
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import jax

from benchmarks.harness import US, check_agreement, first_call, take_turns, timed_calls
from benchmarks.suites import rows_of


class _Worker:
    """A process's place in its suite."""

    def __init__(self, suite):
        self.rows, self.row, self.index = iter(rows_of(suite)), None, -1

    def go_to(self, index):
        """The row, with only the names of its contenders; None after the last."""
        while self.index < index:
            self.row, self.index = next(self.rows, None), self.index + 1
        names = self.row and dict.fromkeys(name for name, function in self.row.contenders.items() if function)
        return self.row and replace(self.row, contenders=names)

    def first_call(self, name):
        return first_call(self.row.contenders[name])

    def timed_calls(self, name, seconds):
        return timed_calls(self.row.contenders[name], seconds)


_worker = functools.cache(_Worker)


def _call(suite, method, *arguments):
    return getattr(_worker(suite), method)(*arguments)


def _configure(cache):
    jax.config.update("jax_default_matmul_precision", "highest")  # a GPU would use TF32
    jax.config.update("jax_compilation_cache_dir", cache)  # so that only the first process compiles
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _run_once(suite, seconds, cache, rows):
    """Add one process's times for each contender to the `rows`, which the first run makes."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def process(name):
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _configure, (cache,))
            return functools.partial(stack.enter_context(pool).submit, _call, suite)

        index = 0
        while row := process(US)("go_to", index).result():
            for arriving in [process(name)("go_to", index) for name in row.contenders]:
                arriving.result()
            calls = {name: process(name)("first_call", name).result() for name in row.contenders}
            if index == len(rows):
                rows.append(row)
                check_agreement(row, calls)
            take_turns(rows[index], lambda name, s: process(name)("timed_calls", name, s).result(), seconds)
            index += 1


def measure_suite(suite, seconds, runs):
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(runs):
            _run_once(suite, seconds / runs, cache, rows)
    return rows
