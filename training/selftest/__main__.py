"""`python -m training.selftest [--json]`: the self-test from a checkout, with nothing installed."""

import argparse
import sys

from .report import print_selftest

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Check this machine's training, and time it.")
    parser.add_argument("--json", action="store_true", help="Print the results as JSON.")
    sys.exit(0 if print_selftest(parser.parse_args().json) else 1)
