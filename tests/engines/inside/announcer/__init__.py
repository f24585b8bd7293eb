"""An SGLang plugin in which each rank announces events from a thread, and notes those it hears."""

import json
import os
import threading
import time
from pathlib import Path

from sglang.srt.managers.scheduler import Scheduler

from kvfence.guard.monitor import Monitor
from kvfence.guard.patching import around
from kvfence.guard.settings import Mode, Settings
from kvfence.guard.sglang.ranks import Ranks

EVENTS = 20


def install():
    def construct(original, scheduler, *args, **kwargs):
        original(scheduler, *args, **kwargs)
        _attach(scheduler, Path(os.environ["ANNOUNCER"]))

    around(Scheduler, "__init__", construct)


def _attach(scheduler, folder):
    ranks = Ranks(Monitor(Settings(Mode.ENFORCE, b"the announcer's key")), scheduler)
    ranks.connect(across_machines=False)
    heard, turn = [], 0

    def count(original, inputs):
        nonlocal turn
        turn += 1
        original(inputs)

    def hear(process, number):
        heard.append((turn, process, number, threading.current_thread() is threading.main_thread()))
        if len(heard) == EVENTS * ranks.size:
            (folder / f"{os.getpid()}.draft").write_text(json.dumps([ranks.rank, heard]))
            (folder / f"{os.getpid()}.draft").rename(folder / f"{os.getpid()}.json")

    def speak():
        while not (folder / "speak").exists():
            time.sleep(0.05)
        if (sleeper := scheduler.idle_sleeper) and (folder / "speak").read_text() == "asleep":
            sleeper.maybe_sleep = sleeper.poller.poll  # so that no timeout wakes it
        time.sleep(2)
        ranks._outbox.send(bytes(32) + b"signed by no rank")
        for number in range(EVENTS):
            ranks.announce("heard", os.getpid(), number)
            time.sleep(0.01)

    around(scheduler, "process_input_requests", count)
    ranks.subscribe("heard", hear)
    threading.Thread(target=speak, daemon=True).start()
