import pytest

from tests.backends.targets import all_targets


@pytest.fixture(params=list(all_targets()))
def target(request):
    return request.param
