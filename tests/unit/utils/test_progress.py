import queue

from dci_lightning.utils import progress


def test_a_redirected_stream_gets_lines_while_the_count_stalls(monkeypatch):
    messages = queue.Queue()
    monkeypatch.setattr(progress.log, "info", messages.put)
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0.001)
    with progress.report_progress("Answering", 2000) as add_completed:
        assert messages.get() == "Answering..."
        assert messages.get().endswith(" s elapsed")
        add_completed(1500)
        assert any("1,500 of 2,000" in messages.get() for _ in range(10_000))
