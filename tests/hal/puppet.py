"""Stands in for the training worker, without torch. It does what the file DEVICE-ATTEMPT in the output folder says."""

import ctypes
import os
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from uniorch.core.worker_protocol import Paused, Saved, Training
from uniorch.tccl.reactor import Reactor
from uniorch.train.agent_link import AgentLink, SupersededError


def hold_the_gil():
    ctypes.PyDLL(None).sleep(300)
    hold_the_gil()  # The signal that asks for the stack ends a sleep.


def wait_in_tccl(link):
    reactor = Reactor()
    while not link.superseded:
        reactor.sleep(0.05)


def take_part(link, assignment):
    link.ready(assignment.rank)
    link.send(Training(assignment.attempt))
    order = Path(assignment.output, f"{assignment.device.id[-1]}-{assignment.attempt}")
    while not link.directive.pause:
        for _ in range(3):
            link.enter("step")
        link.check()
        if order.exists():
            word = order.read_text()
            if word == "hang":
                hold_the_gil()
            elif word == "wait":
                wait_in_tccl(link)
            elif word == "meet":
                link.store(timedelta(minutes=5))
            elif word == "exit":
                sys.exit(0)
        time.sleep(0.02)
    link.send(Paused(assignment.attempt))


def main():
    link = AgentLink()
    link.join()
    while True:
        assignment = link.next_assignment()
        if assignment.rank is None or assignment.leaving:
            link.stand_by()
            continue
        print(f"rank {os.environ['RANK']} of {os.environ['WORLD_SIZE']}")
        with suppress(SupersededError):
            take_part(link, assignment)
        if link.superseded:
            time.sleep(0.1)
            link.send(Saved(assignment.attempt))


if __name__ == "__main__":
    main()
