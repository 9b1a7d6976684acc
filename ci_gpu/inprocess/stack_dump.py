"""Lets the sidecar ask this process for its Python stacks, by a real-time signal.

The sidecar makes a file in the inbox and sends the signal. The handler opens that file, writes the stacks and
closes it, so the process holds no descriptor that a test could find. A process that is stuck in C code runs
no such handler. `stack_file.py` prepares the processes in which that is likely.

The start-up hook imports this module in every process, so it imports only modules that are built in.
"""

import _signal  # type: ignore[import-not-found]  # `signal` would import `enum`
import faulthandler

from .mailbox import APPEND_FLAGS, Mailbox, Namespace, system

# The main thread answers this signal between two bytecodes. That is always safe, but C code never answers.
BETWEEN_BYTECODES = 53
# With `stack_file.py`, any thread answers this signal at once, even if a call into C holds the GIL.
AT_ONCE = 55
# Nobody uses the signal in between. If it has a handler, then the other two are no longer ci-gpu's: native
# code has replaced all handlers, or the job has taken the first.
CANARY = 54
ANSWER_PREFIX = "stacks-"
END_OF_ANSWER = b"\0"


# The state of the handlers, and the functions for them, saved before any test can mock them.
signals = Namespace(
    is_installed=False,
    is_at_once_taken=False,  # by the job
    on_at_once_taken=None,  # a function to call then
    set_handler=_signal.signal,
    register=faulthandler.register,
    dump_traceback=faulthandler.dump_traceback,
)


def answer_path(inbox: str, identity: "str | None") -> str:
    """The file in which the process with this `procfs.identity` answers BETWEEN_BYTECODES."""
    return f"{inbox}/{ANSWER_PREFIX}{str(identity).replace(':', '-')}"


def answer_requests_for_stacks(mailbox: Mailbox) -> None:
    """Makes this process, and each child that it forks, answer BETWEEN_BYTECODES. Only a main thread can."""

    def write_stacks(_number: int, _frame: object) -> None:
        try:
            descriptor = system.open(answer_path(mailbox.inbox, mailbox.identity()), APPEND_FLAGS)
            try:
                signals.dump_traceback(descriptor, True)
                system.write(descriptor, END_OF_ANSWER)
            finally:
                system.close(descriptor)
        except Exception:  # such as RecursionError, which would be raised in the job's own code
            return

    for number in (BETWEEN_BYTECODES, AT_ONCE):
        if _signal.getsignal(number) != _signal.SIG_DFL:
            _give_way(BETWEEN_BYTECODES)
            return
    signals.set_handler(BETWEEN_BYTECODES, write_stacks)
    _signal.signal = _set_handler_for_job
    faulthandler.register = _register_for_job
    signals.is_installed = True


def _set_handler_for_job(signalnum: int, handler: object, /) -> object:
    """Stands in for the function behind `signal.signal`, since /proc cannot show whose a handler is."""
    _give_way(signalnum)
    return signals.set_handler(signalnum, handler)


def _register_for_job(signum: int, *args: object, **kwargs: object) -> None:
    """Stands in for `faulthandler.register`, which would send the stacks to a file of the job's."""
    _give_way(signum)
    signals.register(signum, *args, **kwargs)


def _give_way(number: int) -> None:
    """Shows the sidecar that it must not send a signal that the job is about to take."""
    if number == AT_ONCE:
        signals.is_at_once_taken = True
        if signals.on_at_once_taken:
            signals.on_at_once_taken()
    elif number == BETWEEN_BYTECODES and _signal.getsignal(CANARY) == _signal.SIG_DFL:
        try:
            signals.set_handler(CANARY, lambda *_: None)
        except ValueError:  # outside the main thread
            return
