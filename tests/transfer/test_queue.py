"""The thread that runs an engine's copies."""

import threading
from contextlib import closing
from unittest import mock

from shmcache._transfer.queue import CopyQueue, Task


def test_a_copy_runs_in_a_process_that_may_start_no_more_threads(monkeypatch):
    threads = []
    with closing(CopyQueue("copies")) as queue:
        monkeypatch.setattr("threading.Thread.start", mock.Mock(side_effect=RuntimeError))
        task = Task(lambda cancelled: threads.append(threading.current_thread().name))
        queue.submit(task)
        assert task.done.wait(60)
    assert threads == ["copies"]
