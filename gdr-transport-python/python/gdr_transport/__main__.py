"""The gdrt command."""

import signal
import sys

from . import _native


def main() -> int:
    """Run the command, and return its exit status."""
    # Python's handler would only run once the command had returned.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Python ignores this one, which the ranks of `gdrt run` would inherit.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    # -P keeps the working directory out of the second process's search for modules.
    return _native.run_command(["gdrt", *sys.argv[1:]], [sys.executable, "-P", "-m", "gdr_transport"])


if __name__ == "__main__":
    sys.exit(main())
