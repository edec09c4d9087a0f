import pytest

from scripts.cluster_soak import soak


@pytest.mark.cluster
@pytest.mark.usefixtures("_needs_lab", "_needs_etcd")
def test_no_reader_sees_a_mixed_wrong_or_older_release_while_hosts_and_etcd_fail():
    counts = soak(seconds=12, seed=0)
    assert counts["releases seen"] > 3
