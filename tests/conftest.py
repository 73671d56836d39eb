import psutil
import pytest
from hypothesis import HealthCheck, settings

from benchmarks.cluster import ENVIRONMENT, still_running
from benchmarks.forks import ForkServer

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    import torch

    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def forks():
    with ForkServer(ENVIRONMENT) as server:
        yield server


@pytest.fixture(autouse=True)
def no_leaked_processes():
    before = set(psutil.Process().children(recursive=True))
    yield
    leaked = still_running([child for child in psutil.Process().children(recursive=True) if child not in before], 5)
    for child in leaked:
        child.kill()
    assert not leaked, "the test left processes running"
