"""Runs `eagerpipe bench` over several numbers of micro-batches and link delays.

Flags that it does not know go to `bench`, as in: sweep.py --model llama-1b --schedule 1f1b,auto
"""

import argparse
import json
from pathlib import Path

from launching import bench, print_header, print_row

OVER_TCP = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[4, 16])
    parser.add_argument(
        "--delays-ms", type=float, nargs="+", default=[0, 5], help="any but 0 needs --link mpi"
    )
    parser.add_argument("--link", default="mpi")
    parser.add_argument("--tcp", action="store_true", help="make Open MPI use loopback TCP")
    parser.add_argument("--json", type=Path, help="also write the results into this file")
    args, flags = parser.parse_known_args()

    results = []
    print_header(
        *("micro-batches", "delay ms", "schedule", "overlap", "step ms", "spread", "predicted"),
        *("tokens/s", "hidden ms", "peak GiB"),
    )
    for count in args.micro_batches:
        for delay in args.delays_ms:
            point = ["--micro-batches", count, "--link", args.link, "--link-delay-ms", delay]
            for row in bench(args.ranks, [*flags, *point], OVER_TCP if args.tcp else None):
                results.append({"micro_batches": count, "link_delay_ms": delay, **row})
                print_row(
                    *(count, f"{delay:g}", row["schedule"], "on" if row["overlap"] else "off"),
                    f"{row['step_ms']:.1f}",
                    f"{row['step_ms_max'] - row['step_ms_min']:.1f}",
                    f"{row['predicted_ms']:.1f}",
                    f"{row['tokens_per_s']:,.0f}",
                    f"{row['hidden_comm_ms']:.1f}",
                    f"{row['peak_memory_bytes'] / 2**30:.2f}",
                )
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
