"""How the gates answer."""

import argparse
import sys
from collections.abc import Callable
from functools import partial

from ci_gpu.cli.arguments import add_json_argument
from ci_gpu.cli.common import Command, Invocation, Run, describe_error
from ci_gpu.gates.answer import Answer, Result
from ci_gpu.model.errors import UserError
from ci_gpu.model.plain_text import json_text
from ci_gpu.system.messages import say

BAD_USAGE = 2
_PREFIXES = {Result.YES: "", Result.NO: "no: ", Result.UNKNOWN: "cannot tell: "}


class BadUsage(UserError):
    """Ends a gate with status 2, where any other error means that it cannot tell."""


def answer_json(answer: Answer) -> dict[str, object]:
    objections = [o._asdict() | {"result": o.result.name.lower()} for o in answer.objections]
    return {"result": answer.result.name.lower(), "reason": answer.reason, "objections": objections}


def say_answer(answer: Answer, simulated: bool) -> int:
    say(("SIMULATED devices: " if simulated else "") + _PREFIXES[answer.result] + answer.reason)
    return int(answer.result)


def give_answer(call: Invocation, answer: Answer, simulated: bool = False, **details: object) -> int:
    """Says why in one line on stderr, and returns the exit status."""
    if call.args.format == "json":
        stream = sys.stderr if getattr(call.args, "command", None) else sys.stdout  # stdout is the command's
        print(json_text({**answer_json(answer), "simulated": simulated, **details}), file=stream, flush=True)
    return say_answer(answer, simulated)


def gate(
    example: str, groups: tuple[str, ...], add_arguments: Callable[[argparse.ArgumentParser], None]
) -> Callable[[Run], Command]:
    """A command that has --json, and that answers "cannot tell" to whatever goes wrong."""

    def add_all_arguments(parser: argparse.ArgumentParser) -> None:
        parser.description = (
            f"{parser.description}\nExit status: 0 passed, 1 failed, 2 bad usage, 3 cannot tell."
        )
        add_arguments(parser)
        add_json_argument(parser)

    def guarded(run: Run, call: Invocation) -> int:
        try:
            return run(call)
        except BadUsage as error:
            say(str(error))
            return BAD_USAGE
        except BrokenPipeError:
            raise
        except Exception as error:
            if getattr(call.args, "command", None) and call.job.was_started:
                raise  # the answer was yes, and the status is now the command's
            reason = describe_error(error)
        return give_answer(call, Answer(Result.UNKNOWN, reason))

    return lambda run: Command(
        partial(guarded, run), example, groups, add_all_arguments, error_status=Result.UNKNOWN
    )
