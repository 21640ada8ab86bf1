"""Starts the `torch-mlu-cross` command.

It stands outside the package because importing that loads torch, which takes seconds, and a Ctrl-C
in that time would end in a traceback.
"""

import signal


def main() -> int:
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from torch_mlu_cross import cli

    signal.signal(signal.SIGINT, handler)
    return cli.main()
