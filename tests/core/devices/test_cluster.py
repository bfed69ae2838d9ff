from concurrent import futures

import pytest

from lingo.core import cluster_factory
from lingo.core.hyperparams import ParamsError


def test_the_default_cluster_trains_on_one_device():
    cluster = cluster_factory.Current()
    assert (cluster.job, cluster.do_eval, cluster.num_splits_per_client) == ("trainer", False, 1)


def test_clusters_nest_and_keep_what_they_do_not_change():
    with cluster_factory.ForTestingWorker(mode="sync", job="decoder") as outer:
        with pytest.raises(KeyError), cluster_factory.SetEval(True):
            inner = cluster_factory.Current()
            raise KeyError
        assert cluster_factory.Current() is outer
    assert (inner.job, inner.synchronous, inner.do_eval) == ("decoder", True, True)
    assert not outer.do_eval
    assert cluster_factory.Current().job == "trainer"


def test_a_cluster_is_entered_by_one_thread_only():
    with cluster_factory.SetEval(True), futures.ThreadPoolExecutor() as pool:
        assert not pool.submit(cluster_factory.Current).result().do_eval


def test_a_job_needs_a_replica():
    p = cluster_factory.Cluster.Params().Set(job="decoder")
    with pytest.raises(ParamsError, match="decoder, but that job has 0 replicas"):
        p.Instantiate()
    p.decoder.replicas = 1
    assert p.Instantiate().job_spec.replicas == 1


def test_what_one_device_cannot_do_is_refused_by_name():
    with pytest.raises(ParamsError, match="gpus=2"):
        cluster_factory.ForTestingWorker(gpus=2)
    with pytest.raises(ParamsError, match="replicas"):
        cluster_factory.Cluster.Params().worker.replicas = 2
    with pytest.raises(ParamsError, match="tpus_per_replica"):
        cluster_factory.Cluster.Params().worker.tpus_per_replica = 8
