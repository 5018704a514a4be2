"""The threads that run the tasks of LMCache's server."""

import select
from contextlib import closing
from unittest import mock

from shmcache.integrations.lmcache._tasks import TaskQueue


def test_a_task_runs_in_a_process_that_may_start_no_more_threads(monkeypatch):
    with closing(TaskQueue("load")) as queue:
        monkeypatch.setattr("threading.Thread.start", mock.Mock(side_effect=RuntimeError))
        task = queue.submit(lambda: "loaded", "failed")
        assert select.select([queue.event_fd], [], [], 60)[0]
        assert queue.pop(task) == "loaded"
