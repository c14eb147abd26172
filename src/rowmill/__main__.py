import sys

from rowmill.cli import run_console

sys.exit(run_console())
