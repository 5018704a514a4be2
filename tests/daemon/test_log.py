"""The daemon's log folds repeats and never waits for its reader."""

import logging
import os
import threading
import time

from shmcache._daemon.log import FoldingHandler, LineWriter


def logged(tmp_path, write, **options):
    with open(tmp_path / "log", "w") as file:
        writer = LineWriter(file.fileno())
        handler = FoldingHandler(writer, **options)
        logger = logging.Logger("folding")
        logger.addHandler(handler)
        write(logger)
        handler.report_repeats(everything=True)
        writer.flush(30)
    return (tmp_path / "log").read_text().splitlines()


def test_repeats_become_a_count_and_other_clients_keep_their_line(tmp_path):
    def write(logger):
        for pins in range(500):
            logger.warning("%s leaked %d pins", "engine-1", pins)
        logger.warning("%s leaked %d pins", "engine-2", 7)

    first, other, folded = logged(tmp_path, write)
    assert first.endswith("engine-1 leaked 0 pins")
    assert other.endswith("engine-2 leaked 7 pins")
    assert folded.endswith("engine-1 leaked 499 pins (repeated 499 times)")


def test_message_is_logged_anew_after_a_quiet_spell(tmp_path):
    def write(logger):
        logger.warning("trouble")
        time.sleep(0.02)
        logger.warning("trouble")

    assert [line[-7:] for line in logged(tmp_path, write, window=0.01)] == ["trouble"] * 2


def test_name_cannot_forge_a_line_or_steer_a_terminal(tmp_path):
    (line,) = logged(tmp_path, lambda log: log.warning("%s", "a\nERROR \x1b[2J\u202e"))
    assert line.endswith(r"a\nERROR \x1b[2J\u202e")


def test_unread_pipe_drops_lines_and_says_how_many():
    reader, descriptor = os.pipe()
    writer = LineWriter(descriptor)
    for _ in range(5000):
        writer.write("x" * 200)
    closer = threading.Thread(target=lambda: (writer.flush(30), os.close(descriptor)))
    closer.start()
    with open(reader) as file:
        lines = file.read().splitlines()
    closer.join()
    dropped = sum(int(line.split()[0]) for line in lines if "dropped" in line)
    assert dropped > 0
    assert dropped + lines.count("x" * 200) == 5000
