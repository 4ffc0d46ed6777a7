import argparse
import sys

from .crash import suite as crash
from .speed import suite as speed

parser = argparse.ArgumentParser(prog="python -m bench")
benches = parser.add_subparsers(required=True, metavar="BENCH")
for name, module in (("crash", crash), ("speed", speed)):
    sub = benches.add_parser(name, help=module.__doc__, description=module.__doc__)
    module.add_arguments(sub)
    sub.set_defaults(run=module.run)

if __name__ == "__main__":
    arguments = parser.parse_args()
    sys.exit(arguments.run(arguments))
