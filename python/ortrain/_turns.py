"""Lets one thread at a time use a model, and none once the interpreter is ending."""

import os
import threading


class Turns:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process = os.getpid()
        self.are_over = False

    def __enter__(self) -> None:
        # After a fork the lock may be held by a thread that is not there. The native code refuses such a call.
        if os.getpid() == self._process:
            self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        if os.getpid() == self._process:
            self._lock.release()

    def end(self) -> None:
        """Waits for a daemon thread to finish its step and save, since its libraries are about to be unloaded."""
        self.are_over = True
        self.__enter__()
