"""A test that takes `world` runs on that many ranks, not in pytest's process."""

import inspect

import pytest
from python.ranks import Ranks

_groups = {}


def pytest_generate_tests(metafunc):
    if "world" in metafunc.fixturenames:
        chosen = any("world" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
        if not chosen:
            metafunc.parametrize("world", [2, 3], ids=lambda world: f"{world}ranks")


@pytest.fixture(scope="package", autouse=True)
def _stop_ranks():
    yield
    while _groups:
        _groups.popitem()[1].stop()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    values = pyfuncitem.funcargs
    if (world := values.get("world")) is None:
        return None
    if world not in _groups or not _groups[world].processes:
        _groups[world] = Ranks(world, pyfuncitem._request.getfixturevalue("tmp_path_factory").mktemp("ranks"))
    arguments = {name: values[name] for name in inspect.signature(pyfuncitem.function).parameters}
    _groups[world].run(pyfuncitem.path, pyfuncitem.originalname, arguments)
    return True
