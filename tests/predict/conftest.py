import itertools
from functools import cache

import pytest
from support.servers import Server


@pytest.fixture(scope="session")
def graph(tmp_path_factory):
    """The folder of a model in `support.graphs`, built once."""
    from support import graphs

    @cache
    def build(name, **options):
        path = tmp_path_factory.mktemp(name) / "1"
        getattr(graphs, name)(path, **options)
        return path

    return build


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server with TensorFlow, shared because that is slow to import."""
    store = tmp_path_factory.mktemp("store")
    with Server(store, "--grpc-port=0", predict=True) as server:
        yield server


@pytest.fixture(scope="session")
def upload(server):
    """Upload a model under a new name, and return the client's handle on it."""
    numbers = itertools.count()
    with server.client() as client:

        def add(source):
            model = client.model(f"m{next(numbers)}")
            model.add_version(source)
            return model

        yield add


@pytest.fixture(scope="session")
def zoo(upload, graph):
    """For tests that change nothing."""
    return upload(graph("zoo"))
