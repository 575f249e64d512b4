"""Turns the benchmark's JSON into a Markdown table and a plot.

Several runs on the same kind of device are merged, so a peer that is slow to compile can have a run of its own.
Each time comes from the first file that has it.
"""

import argparse
import json
from pathlib import Path

from benchmarking.report import merge, peers_of, plot, table_header, table_row


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, nargs="+", help="files written by benchmark.py --json")
    parser.add_argument("--plot", type=Path, help="the image to write")
    arguments = parser.parse_args(argv)
    try:
        report = merge([json.loads(path.read_text()) for path in arguments.json])
        peers = peers_of(report)
        print(table_header(peers), *(table_row(row, peers) for row in report["rows"]), sep="\n")
        if arguments.plot:
            plot(report, arguments.plot)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
