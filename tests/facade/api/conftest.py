"""Each test here runs on two ranks that have the facade, and not in pytest's process."""

import inspect
import multiprocessing
from pathlib import Path

import pytest
from python.ranks import Ranks


class FacadeRanks(Ranks):
    """The Trainer and Accelerate print, so these need not be silent."""

    # Accelerate looks for DeepSpeed as it is imported, which in the other tests' fork server it has been.
    context = multiprocessing.get_context("spawn")

    def run(self, path, name, arguments):
        for connection, output in zip(self.connections, self.outputs, strict=True):
            output.write_text("")
            connection.send((path, name, arguments))
        self._collect()


_ranks = []


@pytest.fixture(scope="package", autouse=True)
def _stop_ranks():
    yield
    while _ranks:
        _ranks.pop().stop()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not _ranks or not _ranks[0].processes:
        _ranks[:] = [FacadeRanks(2, pyfuncitem._request.getfixturevalue("tmp_path_factory").mktemp("ranks"))]
    names = inspect.signature(pyfuncitem.function).parameters
    _ranks[0].run(Path(__file__).with_name("start.py"), "start_afresh", {})
    _ranks[0].run(
        pyfuncitem.path, pyfuncitem.originalname, {name: pyfuncitem.funcargs[name] for name in names}
    )
    return True
