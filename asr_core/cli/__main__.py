"""`asr`, and `python -m asr_core.cli`. Each command imports what it needs, so help is instant."""

import io
import pkgutil
import signal
import sys

from asr_core.cli.arguments import build_parser
from asr_core.errors import Ended, require_linux
from asr_core.storage import disk
from asr_core.system.stack import call_with_stack_reserved


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    arguments = vars(build_parser().parse_args())
    if isinstance(sys.stdout, io.TextIOWrapper):  # Transcripts are UTF-8 in any locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        require_linux()
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly under `| head`.
        function = pkgutil.resolve_name(arguments.pop("function"))
        if arguments.pop("checkpoint", None) == "best":
            from asr_core.cli.average import find_best_checkpoint

            arguments["model"] = find_best_checkpoint(arguments["model"])
        sys.exit(call_with_stack_reserved(lambda: function(**arguments)))
    except Exception as error:
        ending = error if isinstance(error, Ended) else disk.as_failure(error)
        if ending is None:
            raise
        print(f"{ending.status.capitalize()}: {ending}", file=sys.stderr)
        sys.exit(ending.exit_code)


if __name__ == "__main__":
    main()
