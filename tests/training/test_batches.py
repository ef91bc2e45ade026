import pytest
import torch

from rgbd_ssl.augment import MultiViewTransform, ViewSettings
from rgbd_ssl.errors import TrainingFailed
from rgbd_ssl.scenes import SceneFrames
from rgbd_ssl.training.batches import BatchDataset, BatchShard
from rgbd_ssl.training.signals import translate_process_errors

CPU = torch.device("cpu")


@pytest.mark.parametrize(("kill_worker", "expected"), [(True, "data worker died"), (False, "reset by peer")])
def test_connection_error_reports_dead_worker_only_if_it_exited(kill_worker, expected, monkeypatch):
    def raise_connection_error(iterator):
        if kill_worker:
            iterator._workers[0].kill()
        raise ConnectionResetError("reset by peer")

    monkeypatch.setattr("torch.utils.data.dataloader._MultiProcessingDataLoaderIter._next_data", raise_connection_error)
    monkeypatch.setattr("torch.utils.data._utils.signal_handling._error_if_any_worker_fails", lambda: None)
    batches = BatchDataset(SceneFrames(2, (24, 32)), MultiViewTransform(ViewSettings(size=16), 1), 0, 64)
    with pytest.raises((TrainingFailed, OSError), match=expected), translate_process_errors():
        next(batches.load_batches(BatchShard(2, 0, 1), 1, CPU))


def test_views_do_not_depend_on_workers_processes_or_resuming():
    batches = BatchDataset(SceneFrames(6, (48, 64)), MultiViewTransform(ViewSettings(size=16), 2), 7, 512)

    def load_last_views(shard, worker_count=0):
        *_, batch = batches.load_batches(shard, worker_count, CPU)
        return [tensor.unflatten(0, (2, -1)) for tensor in batches.augment_batch(batch)["views"]]

    expected = load_last_views(BatchShard(4, 0, 5))
    per_rank = zip(*(load_last_views(BatchShard(4, 4, 5, rank, 2)) for rank in (0, 1)), strict=True)
    torch.testing.assert_close([torch.cat(tensors, dim=1) for tensors in per_rank], expected)
    torch.testing.assert_close(load_last_views(BatchShard(4, 2, 5), worker_count=2), expected)
    sample_keys = [key for batch_keys in batches.iter_sample_keys(BatchShard(4, 0, 3)) for key in batch_keys]
    assert sorted(sample_keys) == [(epoch, index) for epoch in (0, 1) for index in range(6)]
