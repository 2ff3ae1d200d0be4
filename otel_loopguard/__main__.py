"""The `loopguard` command."""

import sys


def main() -> None:
    # A coding agent waits for the hook at every tool call, so it goes round the other commands and their imports.
    if sys.argv[1:2] == ["hook"] and "--help" not in sys.argv:
        from ._commands.hook.run import run_hook

        run_hook(" ".join(sys.argv[2:]))
    else:
        from ._commands.app import main as run_command

        run_command()


if __name__ == "__main__":
    main()
