import pytest


@pytest.fixture(scope="session", autouse=True)
def own_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EQSAT_FUSION_CACHE", str(tmp_path_factory.mktemp("kernels")))
        yield
