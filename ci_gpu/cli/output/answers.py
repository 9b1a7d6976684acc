"""Reports a gate's answer as a line on stderr, an exit status and, on request, JSON."""

import argparse
import sys
from collections.abc import Callable
from functools import partial

from ci_gpu.command.arguments import add_json_argument
from ci_gpu.command.definition import BAD_USAGE, AddArguments, Command, CommandFunction, describe_error
from ci_gpu.command.invocation import Invocation
from ci_gpu.gates.answer import GateAnswer, Objection, Result
from ci_gpu.model.errors import UserError
from ci_gpu.model.plain_text import json_text
from ci_gpu.system.messages import say

_PREFIXES = {Result.YES: "", Result.NO: "no: ", Result.UNKNOWN: "cannot tell: "}


class BadUsage(UserError):
    """An error that ends a gate with status 2. Any other error makes the gate answer "cannot tell"."""


def gate(
    example: str, groups: tuple[str, ...], add_arguments: AddArguments
) -> Callable[[CommandFunction], Command]:
    """Like the `command` decorator, but for gates: adds --json, and turns errors into "cannot tell"."""

    def add_all_arguments(parser: argparse.ArgumentParser) -> None:
        add_arguments(parser)
        add_json_argument(parser)

    return lambda run: Command(
        partial(_run_gate, run),
        example,
        groups,
        add_all_arguments,
        error_status=Result.UNKNOWN,
        exit_statuses="0 passed, 1 failed, 2 bad usage, 3 cannot tell",
    )


def _run_gate(run: CommandFunction, call: Invocation) -> int:
    try:
        return run(call)
    except BadUsage as error:
        say(str(error))
        return BAD_USAGE
    except BrokenPipeError:
        raise
    except Exception as error:
        if call.job_argv and call.job.was_started:
            raise  # the gate has already answered yes, so the exit status must come from the job's command
        reason = describe_error(error)
    return give_answer(call, GateAnswer(Result.UNKNOWN, reason))


def give_answer(call: Invocation, answer: GateAnswer, simulated: bool = False, **details: object) -> int:
    """Prints the answer, with `details` in its JSON, and returns the exit status."""
    if call.args.format == "json":
        stream = sys.stderr if call.job_argv else sys.stdout  # leave stdout to the job's command
        print(json_text({**answer_json(answer), "simulated": simulated, **details}), file=stream, flush=True)
    return say_answer(answer, simulated)


def say_answer(answer: GateAnswer, simulated: bool) -> int:
    """Prints the answer as one line on stderr, and returns the exit status."""
    notice = "SIMULATED devices: " if simulated else ""
    say(notice + _PREFIXES[answer.result] + answer.reason)
    return int(answer.result)


def answer_json(answer: GateAnswer) -> dict[str, object]:
    """Returns the JSON fields that all gates have in common."""
    objections = list(map(_objection_json, answer.objections))
    return {"result": answer.result.name.lower(), "reason": answer.reason, "objections": objections}


def _objection_json(objection: Objection) -> dict[str, object]:
    return objection._asdict() | {"result": objection.result.name.lower()}
