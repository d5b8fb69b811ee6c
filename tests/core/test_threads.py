import scipy.linalg  # noqa: F401  (loads a BLAS)
from threadpoolctl import threadpool_info, threadpool_limits

from workbench.core.threads import limit_blas_threads


def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def test_overlapping_blas_limits_end_with_the_last():
    with threadpool_limits(2, "blas"):
        initial_counts = get_blas_thread_counts()
        first, second = limit_blas_threads(), limit_blas_threads()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert get_blas_thread_counts() == {1}
        second.__exit__(None, None, None)
        assert get_blas_thread_counts() == initial_counts
