"""Manages a sampler's control folder, which contains its locks and its inbox."""

import contextlib
import os

from ci_gpu import packing
from ci_gpu.ci.identity import may_be_same_job
from ci_gpu.recording.inbox import INBOX, MESSAGES, Inbox
from ci_gpu.recording.locks import DRIVER_LOCK, PAUSE_LOCK, SAMPLER_LOCK, is_locked, take_lock, wait_until
from ci_gpu.settings import timeouts
from ci_gpu.sidecar.location import control_folders, control_roots, samplers_on_this_node
from ci_gpu.sidecar.plan import SessionPlan


class Busy(Exception):
    """Raised if the job already has a live sampler in the directory."""


class ControlDirectory:
    """The folder through which commands find, pause and stop this sampler.

    It uses the first writable location. If there is none, the sampler runs without an inbox.
    """

    def __init__(self, plan: SessionPlan) -> None:
        self.inbox: Inbox | None = None
        self._plan = plan
        self._root = ""
        self._directory = ""  # the root, or a folder in it
        self._sampler_lock: int | None = None
        self._driver_lock: int | None = None
        for root in control_roots(plan.directory, plan.environ):
            try:
                self._claim_folder_in(root)
                return
            except OSError:
                self._close_descriptors()

    def _claim_folder_in(self, root: str) -> None:
        """Claims the root, or a subfolder if another sampler holds the root. Raises Busy or OSError."""
        self._root = root
        plan = self._plan
        choices = plan.sampler.choices if plan.has_own_devices else ()
        timeout_s = timeouts.GONE_AFTER_SIGNAL_S if plan.wait_for_predecessor else timeouts.BUSY_DIRECTORY_S
        for control in control_folders(root, plan.environ, choices):
            if not wait_until(lambda: not self._has_duplicate_in(root), timeout_s):
                break
            if self._lock_folder(control):
                return
        raise Busy

    def _has_duplicate_in(self, root: str) -> bool:
        """Whether a live sampler of the same job would make this sampler redundant."""
        own = self._plan.sampler
        samplers = samplers_on_this_node(root, self._plan.environ)
        others = [sampler for sampler in samplers if may_be_same_job(own.job, sampler.job)]
        if self._plan.has_own_devices:
            return any(other.choices == own.choices for other in others)
        return bool(others)

    def _lock_folder(self, directory: str) -> bool:
        """Locks a folder and opens its inbox. Returns False if another sampler holds the lock."""
        self._directory = directory
        os.makedirs(directory, mode=0o700, exist_ok=True)
        self._sampler_lock = take_lock(self._path(SAMPLER_LOCK))
        if self._sampler_lock is None:
            return False
        with contextlib.suppress(OSError):
            os.ftruncate(self._sampler_lock, 0)
            os.write(self._sampler_lock, self._plan.sampler.describe())
        self.inbox = Inbox(directory)
        if os.path.exists(self.pack_folder):  # It was left by an earlier sampler.
            import shutil

            shutil.rmtree(self.pack_folder, ignore_errors=True)
        return True

    @property
    def folder(self) -> str:
        """The folder that the sampler has claimed, which holds its inbox."""
        return self._directory

    @property
    def pack_folder(self) -> str:
        """The folder that the sidecar shares with tests that are packed."""
        return self._path(INBOX, packing.FOLDER)

    def renew(self) -> None:
        """Recreates and locks the control folder if it was removed."""
        if self._sampler_lock is not None and os.fstat(self._sampler_lock).st_nlink == 0:
            had_driver = self._driver_lock is not None
            self._close_descriptors()
            with contextlib.suppress(OSError, Busy):
                self._claim_folder_in(self._root)
            self.show_driver_held(had_driver)

    def is_pause_wanted(self) -> bool:
        """Whether a `ci-gpu pause` is running."""
        return self.inbox is not None and is_locked(self._path(PAUSE_LOCK), shared_counts=True)

    def show_driver_held(self, held: bool) -> None:
        """Takes or releases the lock that tells `ci-gpu pause` whether a probe still has the driver open."""
        if self._driver_lock is None:
            if held and self.inbox:
                with contextlib.suppress(OSError):
                    self._driver_lock = take_lock(self._path(DRIVER_LOCK))
        elif not held:
            os.close(self._driver_lock)
            self._driver_lock = None

    def release(self) -> None:
        """Empties the inbox and drops the locks, at the end of the run."""
        if self.inbox:
            with contextlib.suppress(OSError):  # the messages are in the segment by now
                os.truncate(self._path(INBOX, MESSAGES), 0)
            self.inbox.remove_fifo()
        self._close_descriptors()

    def _close_descriptors(self) -> None:
        self.show_driver_held(False)
        if self.inbox:
            self.inbox.close()
        if self._sampler_lock is not None:
            os.close(self._sampler_lock)
        self.inbox = None
        self._sampler_lock = None

    def _path(self, *names: str) -> str:
        return os.path.join(self._directory, *names)
