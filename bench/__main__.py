import argparse
import sys
from importlib import import_module

_NAMES = ("crash", "speed")

parser = argparse.ArgumentParser(prog="python -m bench")
benches = parser.add_subparsers(required=True, metavar="BENCH")
# Only the bench that is asked for is imported: the crash bench depends on the package's internals.
for name in [name for name in _NAMES if name in sys.argv[1:2]] or _NAMES:
    module = import_module(f"bench.{name}.suite")
    sub = benches.add_parser(name, help=module.__doc__, description=module.__doc__)
    module.add_arguments(sub)
    sub.set_defaults(run=module.run)

if __name__ == "__main__":
    arguments = parser.parse_args()
    sys.exit(arguments.run(arguments))
