"""python -m tests.simulation [--first 0] [--count 100000]"""

import argparse
import logging
import multiprocessing
import sys
import time
from collections import Counter

from tests.simulation.histories import first_failure

_SEEDS_AT_A_TIME = 250


def run(seeds):
    logging.disable()
    seen = Counter()
    return first_failure(seeds, seen), seen


def main():
    parser = argparse.ArgumentParser(description="Play seeded histories, on every core.")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=30_000)
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    shares = [seeds[at : at + _SEEDS_AT_A_TIME] for at in range(0, len(seeds), _SEEDS_AT_A_TIME)]
    began, everything = time.monotonic(), Counter()
    with multiprocessing.Pool() as pool:
        for failure, seen in pool.imap(run, shares):
            if failure:
                sys.exit(failure)
            everything += seen
    for (kind, what), count in sorted(everything.items()):
        print(f"{count:>12,}  {kind}: {what}")
    print(f"{len(seeds):,} histories broke no rule, in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
