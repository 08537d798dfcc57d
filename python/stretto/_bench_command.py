"""The arguments of `stretto bench`."""

import argparse
import re

from ._parser import Parser, add_json

OPERATIONS = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "send_recv",
)
_UNITS = {"": 0, "k": 10, "m": 20, "g": 30}


def _sizes(text: str) -> list[int]:
    sizes = []
    for word in text.split(","):
        match = re.fullmatch(r"(\d+) *([kmg]?)(?:i?b)?", word.strip().lower())
        if match is None or int(match[1]) == 0:
            raise argparse.ArgumentTypeError(f"{word!r} is not a size such as 8, 16K or 4MiB")
        sizes.append(int(match[1]) << _UNITS[match[2]])
    return sizes


def _operations(text: str) -> list[str]:
    names = list(OPERATIONS) if text == "all" else [word.strip() for word in text.split(",")]
    for name in names:
        if name not in OPERATIONS:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(OPERATIONS)}")
    return names


def _ranks(text: str) -> int:
    if not text.isdecimal() or not 2 <= int(text) <= 1024:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 2 to 1024")
    return int(text)


def _bench(arguments: argparse.Namespace) -> int:
    from ._bench import run

    return run(
        arguments.ranks, arguments.ops, arguments.sizes, arguments.dtype, as_json=arguments.json
    )


def add_to(parser: Parser) -> None:
    bench = parser.command(
        "bench", "time collectives beside Gloo", "--ranks 4 --sizes 1K,4M", _bench
    )
    bench.add_argument("--ranks", type=_ranks, default=2, help="default: 2")
    bench.add_argument(
        "--ops",
        type=_operations,
        default=",".join(OPERATIONS[:4]),
        help=f"all, or some of {', '.join(OPERATIONS)}; default: the first four",
    )
    bench.add_argument(
        "--sizes",
        type=_sizes,
        default="8,1K,16K,256K,4M,64M",
        help="bytes in a rank's larger buffer; default: %(default)s",
    )
    bench.add_argument(
        "--dtype", choices=["float32", "float64", "bfloat16", "float16"], default="float32"
    )
    add_json(bench)
