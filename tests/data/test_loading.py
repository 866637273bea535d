import os
import threading

import pytest
import torch
from torch.utils.data import Dataset

from ssnet_torch.data import image_loader
from ssnet_torch.runtime.progress import show_progress


class Recorded(Dataset):
    """Notes which thread reads each item, and gives the reading process as the image."""

    def __init__(self, thread_safe):
        self.thread_safe, self.threads, self.read = thread_safe, set(), [threading.Event() for _ in range(20)]

    def __len__(self):
        return 20

    def __getitem__(self, index):
        self.threads.add(threading.current_thread())
        self.read[index].set()
        return torch.tensor(os.getpid()), index


def test_threads_read_a_bounded_way_ahead():
    dataset = Recorded(thread_safe=True)
    batches = iter(image_loader(dataset, 2))
    assert next(batches)[1].tolist() == [0, 1]
    assert dataset.read[5].wait(30) and not dataset.read[6].is_set()
    assert torch.cat([labels for _, labels in batches]).tolist() == list(range(2, 20))
    assert threading.current_thread() not in dataset.threads


def test_other_datasets_are_read_by_the_caller():
    dataset = Recorded(thread_safe=False)
    assert len(list(image_loader(dataset, 8))) == 3 and dataset.threads == {threading.current_thread()}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_workers_are_processes_when_asked_for():
    images, _ = next(iter(image_loader(Recorded(thread_safe=True), 20, 1, multiprocessing_context="fork")))
    assert images[0] != os.getpid()


def test_a_progress_bar_starts_its_loader_once():
    starts = []

    class Counted(list):
        def __iter__(self):
            starts.append(1)
            return super().__iter__()

    bar = show_progress(Counted("abc"), "Letters", True)
    assert bar.total == 3 and list(bar) == ["a", "b", "c"] and len(starts) == 1
